//! Finds the tokens in a streamed answer. One event or message counts as one token, as it does for the client.

use std::time::Duration;

use hyper::HeaderMap;

use crate::{grpc::Framing, headers::content_type};

/// This much of a line tells what kind it is.
const LINE_START_BYTES: usize = 64;

pub struct Tokens {
    format: Format,
    count: u32,
    /// The latest token came at this time on the attempt's clock.
    last: Duration,
}

enum Format {
    Events(Events),
    Messages(Framing),
}

/// These are the times that one piece of an answer has shown.
#[derive(Debug, Default, PartialEq)]
pub struct Timing {
    pub first_token: Option<Duration>,
    /// Tokens that arrive together share the time since the one before them, so each of `gaps` took `gap`.
    pub gap: Duration,
    pub gaps: u32,
}

impl Tokens {
    /// Returns `None` unless the answer is made of server-sent events.
    pub fn of_events(headers: &HeaderMap) -> Option<Self> {
        content_type(headers).starts_with(b"text/event-stream").then(|| Self::new(Format::Events(Events::default())))
    }

    pub fn of_messages() -> Self {
        Self::new(Format::Messages(Framing::default()))
    }

    fn new(format: Format) -> Self {
        Self { format, count: 0, last: Duration::ZERO }
    }

    /// Returns true once the stream has said that it is complete. Clients may hang up as soon as they see that.
    pub fn is_done(&self) -> bool {
        matches!(&self.format, Format::Events(events) if events.is_done)
    }

    pub fn read(&mut self, data: &[u8], now: Duration) -> Timing {
        // One gRPC message may be a whole answer, so it is a first token only once a second has followed.
        let (new, needed) = match &mut self.format {
            Format::Events(events) => (events.count(data), 1),
            Format::Messages(framing) => (framing.count(data), 2),
        };
        if new == 0 {
            return Timing::default();
        }
        let before = self.count;
        let last = std::mem::replace(&mut self.last, now);
        self.count = before.saturating_add(new);
        Timing {
            first_token: (before < needed && self.count >= needed).then_some(if before == 0 { now } else { last }),
            gap: now.saturating_sub(last) / new,
            gaps: if before == 0 { 0 } else { new },
        }
    }
}

/// Follows a stream of server-sent events, however it is split into frames.
#[derive(Default)]
struct Events {
    line: Vec<u8>,
    has_data: bool,
    is_bookkeeping: bool,
    is_done: bool,
}

impl Events {
    /// Returns the number of events that end in this data and carry a token.
    fn count(&mut self, mut data: &[u8]) -> u32 {
        let mut tokens = 0;
        loop {
            let end = memchr::memchr(b'\n', data);
            let wanted = LINE_START_BYTES - self.line.len();
            self.line.extend_from_slice(&data[..end.unwrap_or(data.len()).min(wanted)]);
            let Some(end) = end else { return tokens };
            tokens += u32::from(self.end_line());
            self.line.clear();
            data = &data[end + 1..];
        }
    }

    /// Returns true if the line ends an event that carries a token.
    fn end_line(&mut self) -> bool {
        let line = self.line.trim_ascii_end();
        if line.is_empty() {
            let is_bookkeeping = std::mem::take(&mut self.is_bookkeeping);
            return std::mem::take(&mut self.has_data) && !is_bookkeeping;
        }
        if let Some(data) = line.strip_prefix(b"data:") {
            self.is_done = data.trim_ascii_start() == b"[DONE]";
            self.has_data = !self.is_done;
        } else if let Some(name) = line.strip_prefix(b"event:") {
            self.is_bookkeeping = is_bookkeeping(name.trim_ascii_start());
        }
        false
    }
}

/// Returns true for the events around the tokens in OpenAI's Responses API and Anthropic's Messages API. Some of them
/// are sent before the prompt has been prefilled.
fn is_bookkeeping(name: &[u8]) -> bool {
    let is_framing = [&b"response."[..], b"content_block_"].iter().any(|start| name.starts_with(start));
    (is_framing && !name.ends_with(b"delta")) || name.starts_with(b"message_") || name == b"ping" || name == b"error"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    #[test]
    fn events_are_counted_however_they_are_split() {
        let stream = b": keep-alive\n\nevent: response.created\ndata: {}\n\n\
            event: response.output_text.delta\r\ndata: {}\r\n\r\ndata: two\ndata: lines\n\n\
            data:{\"text\": \"a line that is longer than the part of it which is ever kept\"}\n\ndata: [DONE]\n\n";
        for size in 1..stream.len() {
            let mut events = Events::default();
            let count: u32 = stream.chunks(size).map(|piece| events.count(piece)).sum();
            assert_eq!((count, events.is_done), (3, true), "{size}");
        }
    }

    #[test]
    fn messages_are_counted_however_they_are_split() {
        let stream = [&[0, 0, 0, 0, 0, 1, 0, 0, 1, 2][..], &[7; 258], &[0, 0, 0, 0, 1, 9, 0, 0]].concat();
        for size in 1..stream.len() {
            let mut framing = Framing::default();
            assert_eq!(stream.chunks(size).map(|piece| framing.count(piece)).sum::<u32>(), 3, "{size}");
        }
    }

    #[test]
    fn tokens_that_arrive_together_share_their_gap() {
        let mut tokens = Tokens::new(Format::Events(Events::default()));
        assert_eq!(tokens.read(b": ping\n\n", ms(10)), Timing::default());
        let first = tokens.read(b"data: role\n\ndata: a\n\n", ms(300));
        assert_eq!((first.first_token, first.gaps), (Some(ms(300)), 0));
        assert_eq!(tokens.read(b"data: b\n\ndata: c\n\n", ms(360)), Timing { first_token: None, gap: ms(30), gaps: 2 });
    }

    #[test]
    fn a_lone_grpc_message_is_no_first_token() {
        let mut tokens = Tokens::of_messages();
        assert_eq!(tokens.read(&[0; 5], ms(300)).first_token, None);
        assert_eq!(tokens.read(&[0; 5], ms(320)), Timing { first_token: Some(ms(300)), gap: ms(20), gaps: 1 });
    }
}

//! Clients and backends on plain threads, whose sleeps are finer than an async runtime's.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};

const REQUEST_BYTES: usize = 256;
const ANSWER_BYTES: usize = 2048;

struct Connection {
    stream: BufReader<TcpStream>,
    message: Vec<u8>,
}

impl Connection {
    /// Creates a connection that sends the same message each time.
    fn new(stream: TcpStream, head: &str, bytes: usize) -> Result<Self> {
        stream.set_nodelay(true)?;
        let head = format!("{head}\r\nContent-Type: application/json\r\nContent-Length: {bytes}\r\n\r\n");
        Ok(Self { stream: BufReader::new(stream), message: (head + &"7".repeat(bytes)).into() })
    }

    fn client(address: SocketAddr) -> Result<Self> {
        Self::new(TcpStream::connect(address)?, "POST /v1/embeddings HTTP/1.1\r\nHost: bench", REQUEST_BYTES)
    }

    fn send(&mut self) -> Result<()> {
        Ok(self.stream.get_mut().write_all(&self.message)?)
    }

    /// Reads one whole message, and returns its first line.
    fn receive(&mut self) -> Result<String> {
        let mut first = String::new();
        let mut line = String::new();
        let mut length = 0;
        self.stream.read_line(&mut first)?;
        while line != "\r\n" {
            line.clear();
            ensure!(self.stream.read_line(&mut line)? > 0, "the connection was closed");
            if let Some((_, value)) = line.split_once(':').filter(|it| it.0.eq_ignore_ascii_case("content-length")) {
                length = value.trim().parse()?;
            }
        }
        self.stream.read_exact(&mut vec![0; length])?;
        Ok(first)
    }

    fn is_answered(&mut self) -> Result<bool> {
        self.send()?;
        Ok(self.receive()?.contains(" 200"))
    }
}

/// Starts a backend that serves one request at a time, in order, each in 0.5 to 1.5 times `service_time`.
pub fn backend(service_time: Duration) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let queue = Arc::new(Mutex::new((Instant::now(), fastrand::Rng::with_seed(1))));
    let converse = move |stream| -> Result<()> {
        let mut connection = Connection::new(stream, "HTTP/1.1 200 OK", ANSWER_BYTES)?;
        loop {
            connection.receive()?;
            let done = queue.lock().map_err(|_| anyhow!("a backend panicked")).map(|mut queue| {
                queue.0 = queue.0.max(Instant::now()) + service_time.mul_f64(0.5 + queue.1.f64());
                queue.0
            })?;
            thread::sleep(done.saturating_duration_since(Instant::now()));
            connection.send()?;
        }
    };
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let converse = converse.clone();
            thread::spawn(move || converse(stream));
        }
    });
    Ok(address)
}

/// Sends requests on a schedule, and returns each one's seconds from when it was due, so that a late client hides
/// nothing. A failure counts as infinitely slow.
pub fn open_loop(addresses: &[SocketAddr], schedule: &[Duration], clients: usize) -> Result<Vec<f64>> {
    let start = Instant::now() + Duration::from_millis(300);
    let schedule = Mutex::new(schedule.iter());
    let next = || Some(start + *schedule.lock().ok()?.next()?);
    let times = each_client(clients, |index| {
        let mut connection = Connection::client(addresses[index % addresses.len()])?;
        let mut times = Vec::new();
        while let Some(due) = next() {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            times.push(if connection.is_answered()? { due.elapsed().as_secs_f64() } else { f64::INFINITY });
        }
        Ok(times)
    })?;
    Ok(times.concat())
}

/// Sends requests back to back until `end`, and returns the number of answers.
pub fn closed_loop(address: SocketAddr, clients: usize, end: Instant) -> Result<usize> {
    let counts = each_client(clients, |_| {
        let mut connection = Connection::client(address)?;
        let mut count = 0;
        while Instant::now() < end {
            count += usize::from(connection.is_answered()?);
        }
        Ok(count)
    })?;
    Ok(counts.iter().sum())
}

fn each_client<T: Send>(clients: usize, run: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let run = &run;
        let threads: Vec<_> = (0..clients).map(|index| scope.spawn(move || run(index))).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a client panicked"))?).collect()
    })
}

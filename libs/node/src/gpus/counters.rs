//! Reads the counters of one GPU that grow with a training job's work. A GPU that lacks one is not faulty.

use std::time::{Duration, Instant, SystemTime};

use nvml_wrapper::{
    GpmSample,
    error::NvmlError,
    sys_exports::field_id::{
        NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES, NVML_FI_DEV_NVLINK_LINK_COUNT, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
        NVML_FI_DEV_PCIE_COUNT_RX_BYTES, NVML_FI_DEV_PCIE_COUNT_TX_BYTES,
    },
};

use super::{Counters, Driver, Total, driver::Field};
use crate::{Error, Result};

/// GPM needs over 100 ms between samples, and the GPU's thread can be woken sooner than that.
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);
/// A counter is not read for this long after a failure that may be transient.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// This scope sums a field over all links.
const ALL_LINKS: u32 = u32::MAX;
/// No GPU has this many NVLinks, so it only bounds a wrong count.
const MOST_LINKS: u64 = 128;

pub(super) struct CounterReader<'a> {
    driver: &'a Driver,
    uuid: String,
    nvlink: Source<ByteFields>,
    pcie: Source<ByteFields>,
    tensor: Source<TensorSample<'a>>,
    next_read: Instant,
    latest: Counters,
}

impl<'a> CounterReader<'a> {
    pub fn new(driver: &'a Driver, uuid: String) -> Self {
        Self {
            driver,
            uuid,
            nvlink: Source::new("NVLink bytes"),
            pcie: Source::new("PCIe bytes"),
            tensor: Source::new("tensor activity"),
            next_read: Instant::now(),
            latest: Counters::default(),
        }
    }

    pub fn read(&mut self) -> Counters {
        if Instant::now() >= self.next_read {
            let driver = self.driver;
            let uuid = self.uuid.as_str();
            let read_fields = |fields: &mut ByteFields| fields.read(driver, uuid);
            self.latest = Counters {
                nvlink_bytes: self.nvlink.read(|| ByteFields::nvlink(driver, uuid), read_fields),
                pcie_bytes: self.pcie.read(|| Ok(ByteFields::pcie()), read_fields),
                tensor_cycles: self.tensor.read(|| TensorSample::take(driver, uuid), |last| last.renew(driver, uuid)),
            };
            self.next_read = Instant::now() + SHORTEST_PERIOD;
        }
        self.latest
    }
}

/// Records how much a counter has grown since it was last read.
struct Increase {
    at: Duration,
    amount: f64,
}

/// Sums one counter's increases, and stops asking for a counter that the GPU lacks.
struct Source<T> {
    name: &'static str,
    state: State<T>,
    sum: f64,
}

enum State<T> {
    Closed { until: Instant },
    Open(T),
    Unsupported,
}

impl<T> Source<T> {
    fn new(name: &'static str) -> Self {
        Self { name, state: State::Closed { until: Instant::now() }, sum: 0.0 }
    }

    fn read(
        &mut self,
        open: impl FnOnce() -> Result<T>,
        read: impl FnOnce(&mut T) -> Result<Increase>,
    ) -> Option<Total> {
        let outcome = match &mut self.state {
            State::Open(counter) => read(counter).map(Some),
            State::Closed { until } if Instant::now() >= *until => open().map(|counter| {
                self.state = State::Open(counter);
                None
            }),
            State::Closed { .. } | State::Unsupported => Ok(None),
        };
        let increase = outcome.unwrap_or_else(|error| {
            tracing::debug!(counter = self.name, %error, "cannot read a GPU's counter");
            let until = Instant::now() + RETRY_AFTER;
            self.state = if is_unsupported(&error) { State::Unsupported } else { State::Closed { until } };
            None
        })?;
        self.sum += increase.amount;
        Some(Total { at: increase.at, value: self.sum })
    }
}

fn is_unsupported(error: &Error) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoPermission, NotFound, NotSupported};
    matches!(
        error,
        Error::Nvml(NotSupported | NoPermission | InvalidArg | NotFound | FunctionNotFound | FailedToLoadSymbol(_))
    )
}

/// Holds the NVML fields that together count a GPU's traffic.
struct ByteFields {
    fields: Vec<Field>,
    bytes_per_unit: f64,
    wraps_at_32_bits: bool,
    /// The list has the last value of each field, and is empty before the first reading.
    last: Vec<u64>,
}

impl ByteFields {
    fn pcie() -> Self {
        let ids = [NVML_FI_DEV_PCIE_COUNT_TX_BYTES, NVML_FI_DEV_PCIE_COUNT_RX_BYTES];
        let fields = ids.map(|id| Field { id, scope: 0 }).into();
        Self { fields, bytes_per_unit: 1.0, wraps_at_32_bits: true, last: Vec::new() }
    }

    /// Chooses the sum over all links, in KiB, or else NVLink 5's count of bytes on each link that has one.
    fn nvlink(driver: &Driver, uuid: &str) -> Result<Self> {
        let of = |fields, bytes_per_unit| Self { fields, bytes_per_unit, wraps_at_32_bits: false, last: Vec::new() };
        let value = |field| driver.fields(uuid, &[field])?.remove(0);
        let sum = Field { id: NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, scope: ALL_LINKS };
        match value(sum) {
            Err(error) if is_unsupported(&error) => {}
            outcome => return outcome.map(|_| of(vec![sum], 1024.0)),
        }
        let links = value(Field { id: NVML_FI_DEV_NVLINK_LINK_COUNT, scope: 0 })?.min(MOST_LINKS) as u32;
        let fields = (0..links).map(|scope| Field { id: NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES, scope });
        let fields: Vec<_> = fields.filter(|field| value(*field).is_ok()).collect();
        if fields.is_empty() { Err(NvmlError::NotSupported.into()) } else { Ok(of(fields, 1.0)) }
    }

    fn read(&mut self, driver: &Driver, uuid: &str) -> Result<Increase> {
        let start = SystemTime::now();
        let values = driver.fields(uuid, &self.fields)?.into_iter().collect::<Result<_>>()?;
        Ok(Increase { at: midpoint_since(start), amount: self.advance(values) })
    }

    /// Returns the bytes since the last values. A field that fell and cannot have wrapped was reset, and adds none.
    fn advance(&mut self, values: Vec<u64>) -> f64 {
        let increase = |(&last, &value): (&u64, &u64)| match value.checked_sub(last) {
            Some(increase) => increase as f64,
            None if self.wraps_at_32_bits && last <= u32::MAX.into() => (value + (1 << 32) - last) as f64,
            None => 0.0,
        };
        let units: f64 = self.last.iter().zip(&values).map(increase).sum();
        self.last = values;
        units * self.bytes_per_unit
    }
}

/// Holds a sample of GPU Performance Monitoring (GPM), whose metrics are means between two samples.
struct TensorSample<'a> {
    sample: GpmSample<'a>,
    at: Duration,
    /// The wall clock can be stepped, so intervals are timed with this.
    taken: Instant,
}

impl<'a> TensorSample<'a> {
    fn take(driver: &'a Driver, uuid: &str) -> Result<Self> {
        let start = SystemTime::now();
        let sample = driver.gpm_sample(uuid)?;
        Ok(Self { sample, at: midpoint_since(start), taken: Instant::now() })
    }

    fn renew(&mut self, driver: &'a Driver, uuid: &str) -> Result<Increase> {
        let earlier = std::mem::replace(self, Self::take(driver, uuid)?);
        let hertz = driver.tensor_hertz(uuid, &earlier.sample, &self.sample)?;
        let cycles = hertz * (self.taken - earlier.taken).as_secs_f64();
        // One NaN would spoil the sum for good.
        Ok(Increase { at: self.at, amount: if cycles.is_finite() { cycles.max(0.0) } else { 0.0 } })
    }
}

fn midpoint_since(start: SystemTime) -> Duration {
    start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default() + start.elapsed().unwrap_or_default() / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_across_a_wrap_but_not_across_a_reset() {
        let mut pcie = ByteFields::pcie();
        let near_wrap = u64::from(u32::MAX) - 9;
        let values = [[near_wrap, 100], [5, 130], [1 << 40, 130], [7, 131]];
        assert_eq!(values.map(|values| pcie.advance(values.into())), [0.0, 45.0, ((1_u64 << 40) - 5) as f64, 1.0]);

        let mut nvlink = ByteFields { bytes_per_unit: 1024.0, wraps_at_32_bits: false, ..ByteFields::pcie() };
        assert_eq!([50, 52, 3, 4].map(|kib| nvlink.advance(vec![kib])), [0.0, 2048.0, 0.0, 1024.0]);
    }

    #[test]
    fn keeps_its_sum_through_a_failure_that_passes() {
        let mut source = Source::new("test");
        let read = |source: &mut Source<()>, outcome: Result<f64>| {
            let increase = outcome.map(|amount| Increase { at: Duration::ZERO, amount });
            source.read(|| Ok(()), |()| increase).map(|total| total.value)
        };
        assert_eq!([2.0; 2].map(|amount| read(&mut source, Ok(amount))), [None, Some(2.0)]);
        assert_eq!(read(&mut source, Err(NvmlError::Timeout.into())), None);
        assert_eq!([2.0; 2].map(|amount| read(&mut source, Ok(amount))), [None, None]);
        let State::Closed { until } = &mut source.state else { panic!("a timeout should be retried") };
        *until = Instant::now();
        assert_eq!([3.0; 2].map(|amount| read(&mut source, Ok(amount))), [None, Some(5.0)]);
    }
}

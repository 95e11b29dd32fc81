use std::{collections::HashMap, path::Path};

use gleaner_policy::clocks::Supported;
use nvml_wrapper::{
    Device, GpmSample, Nvml,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::Clock,
    enums::{
        device::{GpuLockedClocksSetting, SampleValue},
        gpm::GpmMetricId,
    },
    error::{NvmlError, nvml_sym, nvml_try},
    gpm::gpm_metrics_get,
    struct_wrappers::device::FieldValueSample,
};
use nvml_wrapper_sys::bindings::{nvmlFieldValue_t, nvmlValue_t};

use super::{Counters, Fault, Gpu, Readings, device_files, library};
use crate::{Error, Result};

const THROTTLED: ThrottleReasons = ThrottleReasons::SW_POWER_CAP
    .union(ThrottleReasons::HW_SLOWDOWN)
    .union(ThrottleReasons::SW_THERMAL_SLOWDOWN)
    .union(ThrottleReasons::HW_THERMAL_SLOWDOWN)
    .union(ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN);

pub struct Driver {
    nvml: Nvml,
    /// The map gives each GPU's NVML index by its UUID.
    indices: HashMap<String, u32>,
}

/// Identifies one of NVML's field values. For NVLink's fields, the scope is a link.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub id: u32,
    pub scope: u32,
}

impl Driver {
    /// Tries each root in turn: `/` for a driver on the host, or that of a driver container. A library that does not
    /// load, as when an earlier driver has left it behind, is passed over. If none loads, the error is the first one's.
    pub fn load(roots: &[impl AsRef<Path>]) -> Result<Self> {
        device_files::create_missing();
        let mut first_error = None;
        for library in library::find(roots) {
            match Self::open(&library) {
                Ok(driver) => return Ok(driver),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        let roots: Vec<_> = roots.iter().map(|root| root.as_ref().display().to_string()).collect();
        Err(first_error.unwrap_or_else(|| Error::NoNvml(roots.join(" or "))))
    }

    fn open(library: &Path) -> Result<Self> {
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
        let indices =
            (0..nvml.device_count()?).filter_map(|index| Some((nvml.device_by_index(index).ok()?.uuid().ok()?, index)));
        Ok(Self { indices: indices.collect(), nvml })
    }

    pub(super) fn uuids(&self) -> impl Iterator<Item = &str> {
        self.indices.keys().map(String::as_str)
    }

    /// Looks a GPU up by its index if possible, since a search by UUID fails if any GPU of the node is lost.
    fn device(&self, uuid: &str) -> Result<Device<'_>> {
        Ok(self
            .indices
            .get(uuid)
            .map_or_else(|| self.nvml.device_by_uuid(uuid), |index| self.nvml.device_by_index(*index))?)
    }

    /// Lists the node's GPUs. One that has fallen off the bus reports no UUID, and is listed by its index.
    pub(super) fn gpus(&self) -> Result<Vec<Gpu>> {
        let describe = |index| -> Result<Gpu> {
            let device = self.nvml.device_by_index(index)?;
            let supported = self.supported_clocks(&device).map_err(Fault::from);
            Ok(Gpu {
                uuid: device.uuid()?,
                product: device.name()?,
                minor: device.minor_number().ok(),
                memory_bytes: device.memory_info().ok().map(|memory| memory.total),
                has_mig_on: has_mig_on(&device).unwrap_or(false),
                fault: supported.clone().err(),
                supported: supported.ok(),
                ..Gpu::default()
            })
        };
        let lost =
            |index, error: Error| Gpu { uuid: format!("index-{index}"), fault: Some(error.into()), ..Gpu::default() };
        Ok((0..self.nvml.device_count()?)
            .map(|index| describe(index).unwrap_or_else(|error| lost(index, error)))
            .collect())
    }

    /// Returns the graphics clocks that a GPU supports. nvml-wrapper's own method silently gives nonsense for a GPU
    /// with more than 128 clocks.
    #[allow(unsafe_code)]
    fn supported_clocks(&self, device: &Device) -> Result<Supported> {
        let memory_mhz = device.supported_memory_clocks()?.into_iter().max().ok_or(NvmlError::NotSupported)?;
        let list = nvml_sym(self.nvml.lib().nvmlDeviceGetSupportedGraphicsClocks.as_ref())?;
        let mut clocks = vec![0; 4096];
        let mut count = clocks.len() as u32;
        // SAFETY: the handle lives as long as `self`, and NVML writes at most `count` values.
        nvml_try(unsafe { list(device.handle(), memory_mhz, &raw mut count, clocks.as_mut_ptr()) })?;
        clocks.truncate(count as usize);
        Ok(Supported::new(clocks).ok_or(NvmlError::NotSupported)?)
    }

    pub(super) fn read(&self, uuid: &str) -> Result<Readings> {
        let device = self.device(uuid)?;
        let clock_mhz = match device.clock_info(Clock::Graphics) {
            Err(NvmlError::NotSupported) => None,
            clock => Some(clock?),
        };
        Ok(Readings {
            clock_mhz,
            is_throttled: device.current_throttle_reasons().is_ok_and(|reasons| reasons.intersects(THROTTLED)),
            watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            utilisation: device.utilization_rates().ok().map(|percent| f64::from(percent.gpu) / 100.0),
            joules: device.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3),
            counters: Counters::default(),
        })
    }

    /// Reads the fields in one call. nvml-wrapper's own method cannot set a scope, so it reads only link 0.
    #[allow(unsafe_code)]
    pub(super) fn fields(&self, uuid: &str, fields: &[Field]) -> Result<Vec<Result<u64>>> {
        let device = self.device(uuid)?;
        let get = nvml_sym(self.nvml.lib().nvmlDeviceGetFieldValues.as_ref())?;
        let request = |field: &Field| nvmlFieldValue_t {
            fieldId: field.id,
            scopeId: field.scope,
            timestamp: 0,
            latencyUsec: 0,
            valueType: 0,
            nvmlReturn: 0,
            value: nvmlValue_t { ullVal: 0 },
        };
        let mut values: Vec<_> = fields.iter().map(request).collect();
        // SAFETY: the handle lives as long as `self`, and NVML writes only the entries that it is given.
        nvml_try(unsafe { get(device.handle(), values.len() as i32, values.as_mut_ptr()) })?;
        let count = |value| match FieldValueSample::try_from(value)?.value? {
            SampleValue::U32(count) => Ok(count.into()),
            SampleValue::U64(count) => Ok(count),
            SampleValue::I64(_) | SampleValue::F64(_) => Err(NvmlError::NotSupported.into()),
        };
        Ok(values.into_iter().map(count).collect())
    }

    pub(super) fn gpm_sample(&self, uuid: &str) -> Result<GpmSample<'_>> {
        Ok(self.device(uuid)?.gpm_sample()?)
    }

    /// Returns the cycles a second in which tensor cores were active between two samples, at the present SM clock.
    pub(super) fn tensor_hertz(&self, uuid: &str, earlier: &GpmSample, later: &GpmSample) -> Result<f64> {
        let mut metrics = gpm_metrics_get(&self.nvml, earlier, later, &[GpmMetricId::AnyTensorUtil])?;
        let percent = metrics.pop().ok_or(NvmlError::NotSupported)??.value;
        Ok(percent / 100.0 * f64::from(self.device(uuid)?.clock_info(Clock::SM)?) * 1e6)
    }

    pub(super) fn has_mig_on(&self, uuid: &str) -> Result<bool> {
        has_mig_on(&self.device(uuid)?)
    }

    /// Returns the host PIDs of the compute processes on a GPU.
    pub(super) fn processes(&self, uuid: &str) -> Result<Vec<u32>> {
        Ok(self.device(uuid)?.running_compute_processes()?.iter().map(|process| process.pid).collect())
    }

    pub(super) fn lock(&self, uuid: &str, mhz: u32) -> Result<()> {
        let clocks = GpuLockedClocksSetting::Numeric { min_clock_mhz: mhz, max_clock_mhz: mhz };
        Ok(self.device(uuid)?.set_gpu_locked_clocks(clocks)?)
    }

    pub(super) fn reset(&self, uuid: &str) -> Result<()> {
        Ok(self.device(uuid)?.reset_gpu_locked_clocks()?)
    }
}

/// A GPU that cannot have MIG answers with an error.
fn has_mig_on(device: &Device) -> Result<bool> {
    Ok(device.mig_mode()?.current != 0)
}

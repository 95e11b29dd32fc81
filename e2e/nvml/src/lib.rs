//! A test double of `libnvidia-ml.so.1`, for the real nvml-wrapper to load.
//!
//! Like the real library it keeps no state: it asks the "driver", `gpu-double`, whose socket it
//! finds under the same root as itself. So a lock outlives the process that set it.

#![allow(unsafe_code, non_snake_case, reason = "this is a C interface")]
#![allow(clippy::missing_safety_doc, reason = "pointers must be valid, as nvml.h says")]

use std::{
    ffi::{CStr, c_char},
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    str::FromStr,
    sync::OnceLock,
};

type Status = u32;
/// A handle is a GPU's index, plus one so that it is not null.
type Handle = usize;

const SUCCESS: Status = 0;
const NOT_FOUND: Status = 6;
const INSUFFICIENT_SIZE: Status = 7;
const DRIVER_NOT_LOADED: Status = 9;
const UNSIGNED_LONG_LONG: u32 = 3;

/// Finds this copy of the library by the address of its code, since a test may load several.
fn socket() -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let address = socket as *const () as usize;
    let library = maps.lines().find_map(|line| {
        let (start, end) = line.split_whitespace().next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        line.split_whitespace().nth(5).filter(|_| range.contains(&address))
    })?;
    Path::new(library).ancestors().map(|folder| folder.join("gpu.sock")).find(|socket| socket.exists())
}

fn ask<T: FromStr>(question: &str) -> Result<T, Status> {
    static SOCKET: OnceLock<PathBuf> = OnceLock::new();
    let exchange = || {
        let path = SOCKET.get().or_else(|| socket().map(|path| SOCKET.get_or_init(|| path)))?;
        let mut stream = UnixStream::connect(path).ok()?;
        let mut answer = String::new();
        stream.write_all(format!("{question}\n").as_bytes()).ok()?;
        stream.read_to_string(&mut answer).ok().map(|_| answer)
    };
    let answer = exchange().ok_or(DRIVER_NOT_LOADED)?;
    let refusal = answer.strip_prefix("err ").and_then(|code| code.parse().ok()).unwrap_or(NOT_FOUND);
    answer.strip_prefix("ok ").and_then(|value| value.parse().ok()).ok_or(refusal)
}

fn tell(command: &str) -> Status {
    ask::<String>(command).err().unwrap_or(SUCCESS)
}

unsafe fn fetch<T: FromStr>(question: &str, out: *mut T) -> Status {
    // SAFETY: the caller passes a valid pointer.
    ask(question).map(|value| unsafe { out.write(value) }).err().unwrap_or(SUCCESS)
}

unsafe fn fetch_text(question: &str, out: *mut c_char, capacity: u32) -> Status {
    match ask::<String>(question).map(|text| text + "\0") {
        Err(status) => status,
        Ok(text) if text.len() > capacity as usize => INSUFFICIENT_SIZE,
        Ok(text) => {
            // SAFETY: the caller's buffer holds `capacity` bytes.
            unsafe { out.copy_from_nonoverlapping(text.as_ptr().cast(), text.len()) };
            SUCCESS
        }
    }
}

/// Copies a list from the driver into `out`. `count` holds the buffer's size, and gets the list's.
unsafe fn fetch_list<T>(question: &str, count: *mut u32, out: *mut T, entry: fn(u32) -> T) -> Status {
    let list: Vec<_> = match ask::<String>(question) {
        Ok(text) => text.split_whitespace().flat_map(str::parse).map(entry).collect(),
        Err(status) => return status,
    };
    // SAFETY: the caller's buffer holds `count` entries, and no more are written.
    unsafe {
        if (count.replace(list.len() as u32) as usize) < list.len() {
            return INSUFFICIENT_SIZE;
        }
        list.into_iter().enumerate().for_each(|(index, entry)| out.add(index).write(entry));
    }
    SUCCESS
}

#[repr(C)]
pub struct Process {
    pid: u32,
    memory: u64,
    instances: [u32; 2],
}

/// This mirrors the start of `nvmlMemory_v2_t`.
#[repr(C)]
pub struct Memory {
    version: u32,
    total: u64,
}

#[repr(C)]
pub struct FieldValue {
    id: u32,
    scope: u32,
    times: [i64; 2],
    value_type: u32,
    status: Status,
    value: u64,
}

/// This mirrors the start of `nvmlGpmMetricsGet_t`, as far as its first metric's value.
#[repr(C)]
pub struct GpmRequest {
    version: u32,
    count: u32,
    samples: [Handle; 2],
    metric: u32,
    status: Status,
    value: f64,
}

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: each body only passes the caller's pointers on.
            unsafe { $body }
        }
    )*};
}

export! {
    fn nvmlInit_v2() { tell("init") }
    fn nvmlShutdown() { tell("shutdown") }
    fn nvmlDeviceGetCount_v2(count: *mut u32) { fetch("count", count) }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: *mut Handle) { fetch(&format!("handle {}", index + 1), handle) }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: *mut Handle) {
        fetch(&format!("handle {}", CStr::from_ptr(uuid).to_string_lossy()), handle)
    }
    fn nvmlDeviceGetUUID(gpu: Handle, text: *mut c_char, capacity: u32) { fetch_text(&format!("uuid {gpu}"), text, capacity) }
    fn nvmlDeviceGetName(gpu: Handle, text: *mut c_char, capacity: u32) { fetch_text(&format!("name {gpu}"), text, capacity) }
    fn nvmlDeviceGetMinorNumber(gpu: Handle, minor: *mut u32) { fetch(&format!("minor {gpu}"), minor) }
    fn nvmlDeviceGetMemoryInfo_v2(gpu: Handle, memory: *mut Memory) { fetch(&format!("memory {gpu}"), &raw mut (*memory).total) }
    fn nvmlDeviceGetClockInfo(gpu: Handle, _kind: u32, mhz: *mut u32) { fetch(&format!("clock {gpu}"), mhz) }
    fn nvmlDeviceGetSupportedMemoryClocks(gpu: Handle, count: *mut u32, mhz: *mut u32) {
        fetch_list(&format!("memory-clocks {gpu}"), count, mhz, |mhz| mhz)
    }
    fn nvmlDeviceGetSupportedGraphicsClocks(gpu: Handle, _memory_mhz: u32, count: *mut u32, mhz: *mut u32) {
        fetch_list(&format!("clocks {gpu}"), count, mhz, |mhz| mhz)
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(gpu: Handle, count: *mut u32, processes: *mut Process) {
        fetch_list(&format!("processes {gpu}"), count, processes, |pid| Process { pid, memory: 0, instances: [u32::MAX; 2] })
    }
    fn nvmlDeviceGetMigMode(gpu: Handle, current: *mut u32, _pending: *mut u32) { fetch(&format!("mig {gpu}"), current) }
    fn nvmlDeviceGetPowerUsage(gpu: Handle, milliwatts: *mut u32) { fetch(&format!("power {gpu}"), milliwatts) }
    fn nvmlDeviceGetUtilizationRates(gpu: Handle, percents: *mut [u32; 2]) {
        percents.write([0; 2]);
        fetch(&format!("utilisation {gpu}"), percents.cast::<u32>())
    }
    fn nvmlDeviceGetTotalEnergyConsumption(gpu: Handle, millijoules: *mut u64) { fetch(&format!("energy {gpu}"), millijoules) }
    fn nvmlDeviceGetFieldValues(gpu: Handle, count: i32, fields: *mut FieldValue) {
        for field in std::slice::from_raw_parts_mut(fields, count as usize) {
            field.value_type = UNSIGNED_LONG_LONG;
            field.status = fetch(&format!("field {gpu} {} {}", field.id, field.scope), &raw mut field.value);
        }
        SUCCESS
    }
    fn nvmlGpmSampleAlloc(_sample: *mut Handle) { SUCCESS }
    fn nvmlGpmSampleFree(_sample: Handle) { SUCCESS }
    fn nvmlGpmSampleGet(gpu: Handle, _sample: Handle) { tell(&format!("gpm-sample {gpu}")) }
    fn nvmlGpmMetricsGet(request: *mut GpmRequest) { fetch(&format!("gpm-metric {}", (*request).metric), &raw mut (*request).value) }
    fn nvmlDeviceSetGpuLockedClocks(gpu: Handle, _min_mhz: u32, max_mhz: u32) { tell(&format!("lock {gpu} {max_mhz}")) }
    fn nvmlDeviceResetGpuLockedClocks(gpu: Handle) { tell(&format!("reset {gpu}")) }
}

//! ONNX Runtime: finding it, and running one session from many threads.

use std::{
    ffi::CString,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
    sync::{Arc, LazyLock},
};

use anyhow::{Context, anyhow};
use ort::{
    AsPointer,
    environment::Environment,
    logging::LogLevel,
    value::{DynValue, Outlet, TensorElementType, ValueType},
};

use crate::{
    failure::{Failure, Result},
    tensor::{DataType, Signature, Tensor, with_element},
};

const HOW_TO_GET_IT: &str = "Install it with `pip install onnxruntime`, `conda install -c conda-forge onnxruntime-cpp` or \
    `apt install libonnxruntime-dev`, and set ORT_DYLIB_PATH to its libonnxruntime.so if it is still not found";

#[derive(Clone)]
pub struct Runtime(Arc<Environment>);

impl Runtime {
    /// Returns the process's runtime. It may only ever have one, though it may load a model twice.
    pub fn load() -> anyhow::Result<Self> {
        static RUNTIME: LazyLock<anyhow::Result<Runtime>> = LazyLock::new(Runtime::start);
        RUNTIME.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
    }

    fn start() -> anyhow::Result<Self> {
        let builder = match std::env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty()) {
            Some(path) => ort::init_from(&path).map_err(|error| {
                anyhow!("cannot load ONNX Runtime from ORT_DYLIB_PATH={}: {error}. {HOW_TO_GET_IT}", path.display())
            })?,
            None => {
                let found = usual_places().into_iter().find_map(|path| ort::init_from(path).ok());
                found.with_context(|| format!("ONNX Runtime 1.17 or later was not found. {HOW_TO_GET_IT}"))?
            }
        };
        let environment = builder.with_telemetry(false).build()?;
        // ONNX Runtime's errors are returned to the caller, and logging them too would report them twice.
        environment.set_log_level(LogLevel::Fatal);
        Ok(Self(environment.into()))
    }

    /// Opens a session. An explicit thread count also keeps ONNX Runtime from pinning its threads.
    pub fn open(&self, path: &Path, threads: usize) -> ort::Result<Session> {
        let session = ort::session::Session::builder(&self.0)?
            .with_intra_threads(threads)?
            .with_intra_op_spinning(false)?
            // A pattern is kept for every shape, and batches come in hundreds of shapes.
            .with_memory_pattern(false)?
            // Without VNNI, the quickest int8 product saturates at 16 bits, and would give other results.
            .with_precise_qmm()?
            .with_log_level(LogLevel::Fatal)?
            .commit_from_file(path)?;
        Ok(Session { session, threads })
    }
}

/// Returns where the library may be: beside this program, in the active Python or conda environment,
/// and on the loader's path.
fn usual_places() -> Vec<PathBuf> {
    let entries = |folder: &Path, prefix: &str| -> Vec<PathBuf> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path())
            .collect()
    };
    let own_folder = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let mut prefixes: Vec<_> =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].iter().filter_map(std::env::var_os).map(PathBuf::from).collect();
    prefixes.extend(own_folder.as_ref().map(|folder| folder.join("..")));
    prefixes.extend(std::env::home_dir().map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());

    let mut folders = Vec::from_iter(own_folder);
    for lib in prefixes.iter().map(|prefix| prefix.join("lib")) {
        let pythons = entries(&lib, "python3");
        folders.push(lib);
        folders.extend(
            pythons.iter().flat_map(|python| {
                ["site", "dist"].map(|kind| python.join(format!("{kind}-packages/onnxruntime/capi")))
            }),
        );
    }
    folders.push(format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH).into());
    let mut places: Vec<_> = folders.iter().flat_map(|folder| entries(folder, "libonnxruntime.so")).collect();
    places.extend(["libonnxruntime.so", "libonnxruntime.so.1"].map(PathBuf::from));
    places
}

/// Holds one copy of the weights, which every instance shares.
pub struct Session {
    session: ort::session::Session,
    pub threads: usize,
}

impl Session {
    pub fn inputs(&self) -> anyhow::Result<Vec<Signature>> {
        let known = |input: &Outlet| {
            signature(input).with_context(|| {
                format!("the model's input {:?} is a {}, which cannot be sent", input.name(), input.dtype())
            })
        };
        self.session.inputs().iter().map(known).collect()
    }

    /// Returns the model's tensor outputs. Sequences and maps have no form in the protocols, and are left out.
    pub fn outputs(&self) -> Vec<Signature> {
        self.session.outputs().iter().filter_map(signature).collect()
    }

    /// Runs the model through a shared reference. The `ort` crate's own `run` wants the session to
    /// itself, for the sake of execution providers that are not thread-safe. The CPU's is, and a
    /// session for each instance would copy the weights.
    #[allow(unsafe_code)]
    pub fn run(&self, inputs: &[(&str, DynValue)], outputs: &[&str]) -> ort::Result<Vec<DynValue>> {
        let names = inputs.iter().map(|(name, _)| name).chain(outputs).map(|name| CString::new(*name));
        let names = names.collect::<std::result::Result<Vec<_>, _>>().map_err(ort::Error::wrap)?;
        let names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let (input_names, output_names) = names.split_at(inputs.len());
        let values: Vec<_> = inputs.iter().map(|(_, value)| value.ptr()).collect();
        let mut results = vec![ptr::null_mut(); outputs.len()];
        // SAFETY: each array has the length given with it, and outlives the call, as do the strings
        // and values that it points to. ONNX Runtime documents `Run` as safe to call concurrently.
        unsafe {
            ort::Error::result_from_status((ort::api().Run)(
                self.session.ptr().cast_mut(),
                ptr::null(),
                input_names.as_ptr(),
                values.as_ptr(),
                values.len(),
                output_names.as_ptr(),
                results.len(),
                results.as_mut_ptr(),
            ))?;
        }
        let own = |result| {
            let result = NonNull::new(result).ok_or_else(|| ort::Error::new("an output is missing"))?;
            // SAFETY: `Run` has handed us this value, from the session's allocator, and it is taken once.
            Ok(unsafe { DynValue::from_ptr(result, Some(self.session.allocator())) })
        };
        results.into_iter().map(own).collect()
    }
}

fn signature(outlet: &Outlet) -> Option<Signature> {
    let ValueType::Tensor { ty, shape, .. } = outlet.dtype() else { return None };
    Some(Signature::new(outlet.name(), datatype(*ty)?, shape))
}

fn datatype(element: TensorElementType) -> Option<DataType> {
    use ort::value::IntoTensorElementType;
    let is_it = |datatype: &DataType| {
        element == with_element!(datatype, T => T::into_tensor_element_type(), bytes => TensorElementType::String)
    };
    DataType::ALL.into_iter().find(is_it)
}

pub fn to_value(tensor: &Tensor) -> Result<DynValue> {
    let shape = tensor.shape.clone();
    let value = with_element!(tensor.datatype,
        T => ort::value::Tensor::from_array((shape, Vec::from_iter(tensor.values::<T>()))).map(|it| it.into_dyn()),
        bytes => {
            let texts = Vec::from_iter(tensor.texts()?.into_iter().map(String::from));
            ort::value::Tensor::from_string_array((shape, &texts[..])).map(|it| it.into_dyn())
        }
    );
    value.map_err(|error| Failure::bad_input(format!("input {:?}: {error}", tensor.name)))
}

pub fn from_value(signature: &Signature, value: &DynValue) -> Result<Tensor> {
    let Signature { name, datatype, .. } = signature;
    let tensor = with_element!(datatype,
        T => value
            .try_extract_tensor::<T>()
            .map(|(shape, data)| Tensor::of(name, *datatype, shape.to_vec(), data.iter().copied())),
        bytes => value.try_extract_strings().map(|(shape, strings)| Tensor::of_strings(name, shape.to_vec(), strings))
    );
    tensor.map_err(Failure::internal)
}

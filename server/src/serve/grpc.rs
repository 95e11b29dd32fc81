//! The Open Inference Protocol over gRPC.

use std::{sync::Arc, time::Instant};

use axum::{
    Router,
    extract::State,
    middleware::{self, Next},
};
use bytes::Bytes;
use prost::Message;
use tonic::{Code, Request, Response, Status};

use self::api::{
    Contents, Empty, ModelInferRequest, ModelInferResponse, ModelMetadataResponse, ModelName, ServerMetadataResponse,
    Verdict,
    grpc_inference_service_server::{GrpcInferenceService, GrpcInferenceServiceServer},
};
use super::{App, MAX_BODY_BYTES, http::read_body, inference, room::Room, wire::write_integer};
use crate::{
    failure::{Failure, Result, require},
    tensor::{DataType, Element, Signature, Tensor, write_string},
};

pub mod api {
    tonic::include_proto!("inference");
}

const MAX_NAMES_BYTES: usize = 16 << 10;

type Reply<T> = std::result::Result<Response<T>, Status>;

pub(super) fn routes(service: Arc<App>) -> Router {
    let server = GrpcInferenceServiceServer::new(Grpc(service.clone())).max_decoding_message_size(MAX_BODY_BYTES);
    Router::new()
        .route_service("/inference.GRPCInferenceService/{method}", server)
        .route_layer(middleware::from_fn_with_state(service, within_limits))
}

/// Applies the limits on bodies to a gRPC call. Every method is unary, so its message can be read as any other body is.
async fn within_limits(
    State(service): State<Arc<App>>,
    request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let (head, body) = request.into_parts();
    // The other methods must answer while the model loads, or the server is full. Their messages are a few names.
    let body = if head.uri.path().ends_with("/ModelInfer") {
        read_body(&service, axum::extract::Request::from_parts(head.clone(), body)).await.map(|(body, _)| body)
    } else {
        axum::body::to_bytes(body, MAX_NAMES_BYTES).await.map_err(Failure::bad_input)
    };
    match body {
        Ok(body) => next.run(axum::extract::Request::from_parts(head, body.into())).await,
        Err(failure) => Status::from(failure).into_http(),
    }
}

struct Grpc(Arc<App>);

#[tonic::async_trait]
impl GrpcInferenceService for Grpc {
    async fn server_live(&self, _: Request<Empty>) -> Reply<Verdict> {
        Ok(Response::new(Verdict { yes: true }))
    }

    async fn server_ready(&self, _: Request<Empty>) -> Reply<Verdict> {
        Ok(Response::new(Verdict { yes: self.0.component.is_ready() }))
    }

    async fn model_ready(&self, request: Request<ModelName>) -> Reply<Verdict> {
        let ModelName { name, version } = request.get_ref();
        Ok(Response::new(Verdict { yes: self.0.check_name(name, version).is_ok() && self.0.component.is_ready() }))
    }

    async fn server_metadata(&self, _: Request<Empty>) -> Reply<ServerMetadataResponse> {
        let name = inference::SERVER_NAME.into();
        let version = env!("CARGO_PKG_VERSION").into();
        Ok(Response::new(ServerMetadataResponse {
            name,
            version,
            extensions: inference::EXTENSIONS.map(Into::into).into(),
        }))
    }

    async fn model_metadata(&self, request: Request<ModelName>) -> Reply<ModelMetadataResponse> {
        let ModelName { name, version } = request.into_inner();
        self.0.check_name(&name, &version)?;
        let model = &self.0.engine()?.model;
        let describe =
            |signatures: Vec<Signature>| signatures.iter().map(|it| header(&it.name, it.datatype, &it.shape)).collect();
        let inputs = describe(inference::inputs(model));
        let outputs = describe(inference::outputs(model));
        Ok(Response::new(ModelMetadataResponse {
            name,
            versions: vec!["1".into()],
            platform: inference::PLATFORM.into(),
            inputs,
            outputs,
        }))
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        let arrived = Instant::now();
        let service = &self.0;
        let room: Room = request.extensions().get().cloned().unwrap_or_default();
        let request = request.into_inner();
        let size = request.encoded_len();
        let ModelInferRequest { model_name, model_version, id, parameters, inputs, outputs, raw_input_contents } =
            request;
        service.check_name(&model_name, &model_version)?;
        let (answers, wanted) = (service.answer(&room, arrived, size, move |_, model| {
            let requested: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
            let prompt_name = parameters.get("prompt_name").map(|parameter| parameter.string_param.as_str());
            inference::prepare(model, tensors(inputs, raw_input_contents)?, &requested, prompt_name)
        }))
        .await?;
        let model = &service.engine()?.model;
        let tensors = inference::respond(model, answers, &wanted);
        // The size of raw tensors is known only now, and encoding copies them.
        room.resize(&model.memory, tensors.iter().map(|tensor| 2 * tensor.data.len()).sum())?;
        let (outputs, raw_output_contents) =
            tensors.into_iter().map(|it| (header(&it.name, it.datatype, &it.shape), it.data)).unzip();
        Ok(Response::new(ModelInferResponse {
            model_name,
            model_version: "1".into(),
            id,
            outputs,
            raw_output_contents,
        }))
    }
}

fn header(name: &str, datatype: DataType, shape: &[i64]) -> api::Tensor {
    api::Tensor { name: name.into(), datatype: datatype.to_string(), shape: shape.into(), contents: None }
}

pub fn tensors(inputs: Vec<api::Tensor>, raw: Vec<Bytes>) -> Result<Vec<Tensor>> {
    require!(
        raw.is_empty() || raw.len() == inputs.len(),
        "there are {} raw_input_contents for {} inputs",
        raw.len(),
        inputs.len()
    );
    let mut raw = raw.into_iter();
    let tensor = |api::Tensor { name, datatype, shape, contents }| {
        let datatype = datatype.parse()?;
        let contents = contents.unwrap_or_default();
        let data = match raw.next() {
            Some(data) => {
                require!(contents == Contents::default(), "input {name:.64?} has both contents and raw_input_contents");
                data
            }
            None => pack(datatype, contents).ok_or_else(|| {
                Failure::bad_input(format!("the contents of input {name:.64?} do not fit {datatype}"))
            })?,
        };
        Tensor::checked(name, datatype, shape, data)
    };
    inputs.into_iter().map(tensor).collect()
}

fn pack(datatype: DataType, contents: Contents) -> Option<Bytes> {
    fn integers(datatype: DataType, values: Vec<impl Into<i128>>, out: &mut Vec<u8>) -> Option<()> {
        values.into_iter().all(|value| write_integer(datatype, value.into(), out)).then_some(())
    }
    let mut out = Vec::new();
    match datatype {
        DataType::Bool => contents.bool_contents.into_iter().for_each(|value| value.write(&mut out)),
        DataType::Int8 | DataType::Int16 | DataType::Int32 => integers(datatype, contents.int_contents, &mut out)?,
        DataType::Uint8 | DataType::Uint16 | DataType::Uint32 => integers(datatype, contents.uint_contents, &mut out)?,
        DataType::Int64 => integers(datatype, contents.int64_contents, &mut out)?,
        DataType::Uint64 => integers(datatype, contents.uint64_contents, &mut out)?,
        DataType::Fp32 => contents.fp32_contents.into_iter().for_each(|value| value.write(&mut out)),
        DataType::Fp64 => contents.fp64_contents.into_iter().for_each(|value| value.write(&mut out)),
        DataType::Bytes => contents.bytes_contents.iter().for_each(|value| write_string(value, &mut out)),
        // The protocol has no contents field for FP16.
        DataType::Fp16 => return None,
    }
    Some(out.into())
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let code = match &failure {
            Failure::BadInput(_) => Code::InvalidArgument,
            Failure::TooLarge(_) | Failure::OverCap(_) => Code::OutOfRange,
            Failure::NotFound(_) => Code::NotFound,
            Failure::Overloaded { .. } | Failure::Full(_) | Failure::Loading => Code::Unavailable,
            Failure::Internal(cause) => {
                tracing::error!(cause, "a request failed");
                Code::Internal
            }
        };
        let mut status = Self::new(code, format!("{:.1000}", failure.to_string()));
        if let Some(seconds) = failure.retry_after() {
            status.metadata_mut().insert("retry-after", seconds.into());
            status.metadata_mut().insert("grpc-retry-pushback-ms", (seconds * 1000).into());
        }
        status
    }
}

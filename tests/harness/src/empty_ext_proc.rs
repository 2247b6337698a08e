//! A full-duplex ext_proc server that hands everything straight back: the least that an EPP can cost.

use std::net::SocketAddr;

use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::{
    ExternalProcessor, ExternalProcessorServer,
};
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request as Part;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response as Answer;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyMutation, BodyResponse, CommonResponse, HttpBody, ProcessingRequest, ProcessingResponse,
    StreamedBodyResponse, body_mutation,
};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use podpick_extproc::authority::Repaired;
use tonic::{Request, Response, Status, Streaming};

/// Only calls from Istio need their authority repaired, and the baseline must not pay for that.
pub enum Callers {
    PlainEnvoy,
    Istio,
}

pub async fn serve(listen: SocketAddr, callers: Callers) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind(listen).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let service = TowerToHyperService::new(ExternalProcessorServer::new(Echo));
        // Large windows, so that flow control does not add round trips of its own.
        let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        server.initial_stream_window_size(8 << 20).initial_connection_window_size(64 << 20);
        match callers {
            Callers::Istio => {
                drop(tokio::spawn(server.serve_connection(TokioIo::new(Repaired::new(socket)), service)))
            }
            Callers::PlainEnvoy => drop(tokio::spawn(server.serve_connection(TokioIo::new(socket), service))),
        }
    }
}

struct Echo;

#[tonic::async_trait]
impl ExternalProcessor for Echo {
    type ProcessStream = BoxStream<'static, Result<ProcessingResponse, Status>>;

    async fn process(
        &self,
        request: Request<Streaming<ProcessingRequest>>,
    ) -> Result<Response<Self::ProcessStream>, Status> {
        let respond = |request: ProcessingRequest| ProcessingResponse {
            response: request.request.map(answer),
            ..Default::default()
        };
        Ok(Response::new(Box::pin(request.into_inner().map_ok(respond))))
    }
}

fn answer(part: Part) -> Answer {
    match part {
        Part::RequestHeaders(_) => Answer::RequestHeaders(Default::default()),
        Part::ResponseHeaders(_) => Answer::ResponseHeaders(Default::default()),
        Part::RequestBody(body) => Answer::RequestBody(echo(body)),
        Part::ResponseBody(body) => Answer::ResponseBody(echo(body)),
        Part::RequestTrailers(_) => Answer::RequestTrailers(Default::default()),
        Part::ResponseTrailers(_) => Answer::ResponseTrailers(Default::default()),
    }
}

fn echo(body: HttpBody) -> BodyResponse {
    let streamed =
        StreamedBodyResponse { body: body.body, end_of_stream: body.end_of_stream, ..Default::default() };
    let body_mutation =
        Some(BodyMutation { mutation: Some(body_mutation::Mutation::StreamedResponse(streamed)) });
    BodyResponse { response: Some(CommonResponse { body_mutation, ..Default::default() }) }
}

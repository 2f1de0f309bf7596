//! The requests about a sandbox's git repository that `diff` and `pull` share.

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{ExportRequest, SurveyRequest, SurveyResponse},
    daemon::{SendRequest, SendResponse, send_request::Item},
};

use crate::args::Repository;

/// Finds the repository in the sandbox, and lists its refs.
pub(crate) async fn survey(client: &Client, args: &Repository) -> Result<SurveyResponse> {
    let request = SurveyRequest {
        sandbox: args.id.clone(),
        path: args.path.clone(),
    };
    Ok(client.repositories().survey(request).await?.into_inner())
}

/// Streams a patch, a pack or an LFS object out of the repository at `path`. The request is sent on the first poll.
pub(crate) fn export(
    client: &Client,
    sandbox: &str,
    path: &str,
    item: Item,
) -> BoxStream<'static, Result<SendResponse>> {
    let request = ExportRequest {
        sandbox: sandbox.into(),
        item: Some(SendRequest {
            path: path.into(),
            item: Some(item),
        }),
    };
    let mut repositories = client.repositories();
    let open = async move {
        let response = repositories.export(request).await;
        response.map(tonic::Response::into_inner)
    };
    stream::once(open)
        .try_flatten()
        .map(|response| Ok(response?.piece.unwrap_or_default()))
        .boxed()
}

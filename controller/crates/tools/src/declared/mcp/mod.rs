//! The type `mcp`: a server whose tools become ours, as `NAME__TOOL`.
//!
//! A [`Server`] is its settings, and a [`Session`] one sandbox's use of it. All that a server says is untrusted: its
//! annotations are not read, its schemas are not run, and its texts are bounded.

mod calm;
mod link;
mod trouble;

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents, Tool};
use sandboxctl_config::{JOINT, ToolSafety, is_name, wildcard};
use sandboxctl_host::secrets::EphemeralSecret;
use sandboxd_proto::{Failure, Reason, Result, controller::Image};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use self::link::{Address, Link};
use super::{auth::Access, build::Table};
use crate::tool::{
    Action, ActionError, ActionOutput, CallLimits, Context, CustomTool, Declaration, Location,
    ProviderContext, without_hidden,
};

const MAX_DESCRIPTION: usize = 4000;
const MAX_SCHEMA: usize = 64 << 10;

pub(super) struct Server {
    name: String,
    address: Address,
    terms: CallLimits,
    include: Option<Vec<String>>,
    read_only_tools: Vec<String>,
}

impl Server {
    pub(super) fn new(table: &Table<'_>, terms: CallLimits) -> Result<Self> {
        if table.name.len() > 32 {
            return Err(table.refuse(
                "",
                "has too long a name to start those of its tools",
                "use up to 32 characters",
            ));
        }
        let (include, read_only_tools) = (
            table.declared.include.clone(),
            table.declared.read_only_tools.clone(),
        );
        Ok(Self {
            name: table.name.into(),
            address: Address::new(table)?,
            terms,
            include,
            read_only_tools,
        })
    }

    pub(super) fn is_in_sandbox(&self) -> bool {
        matches!(self.address, Address::Command(_))
    }

    pub(super) fn check_setup(&self, services: &ProviderContext) -> Result<()> {
        self.address
            .access()
            .into_iter()
            .try_for_each(|access| access.check_setup(services))
    }

    /// A name that had to be changed ends in a digest of the real one, so that no rule for another tool fits it.
    fn name_for(&self, tool: &str) -> String {
        let whole = format!("{}{JOINT}{tool}", self.name);
        if is_name(&whole) {
            return whole;
        }
        let plain = whole.replace(
            |character: char| !character.is_ascii_alphanumeric() && character != '-',
            "_",
        );
        format!("{plain:.55}_{}", hex::encode(&Sha256::digest(tool)[..4]))
    }

    fn includes(&self, tool: &str) -> bool {
        self.include.as_ref().is_none_or(|patterns| {
            patterns
                .iter()
                .any(|pattern| wildcard(pattern.split('*'), tool))
        })
    }

    /// `tool` is as the server names it.
    fn custom(
        &self,
        tool: &str,
        declaration: Declaration,
        session: Weak<Session>,
    ) -> Arc<CustomTool> {
        let only_reads = self
            .read_only_tools
            .iter()
            .any(|pattern| wildcard(pattern.split('*'), tool));
        let terms = CallLimits {
            safety: if only_reads {
                ToolSafety::Read
            } else {
                self.terms.safety
            },
            ..self.terms.clone()
        };
        let action = Box::new(Remote {
            session,
            name: tool.into(),
            place: if self.is_in_sandbox() {
                Location::Sandbox
            } else {
                Location::Remote
            },
        });
        Arc::new(CustomTool {
            declaration: Arc::new(declaration),
            terms,
            input: None,
            output: None,
            action,
        })
    }

    /// What a tool of this name would be, for judging a call without asking the server.
    pub(super) fn presumed(&self, name: &str) -> Option<Arc<CustomTool>> {
        let (_, tool) = name
            .split_once(JOINT)
            .filter(|(_, tool)| self.includes(tool))?;
        Some(self.custom(
            tool,
            Declaration::new(name.into(), String::new(), Value::Null, None),
            Weak::new(),
        ))
    }

    fn blame(&self, failure: Failure) -> Failure {
        Failure {
            message: format!("the provider {}: {}", self.name, failure.message),
            ..failure
        }
    }
}

pub(super) struct Session {
    pub server: Arc<Server>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    link: Option<Arc<Link>>,
    tools: Option<Vec<Arc<CustomTool>>>,
    /// The access token of the last connection, and one that the server has refused.
    granted: Option<Arc<EphemeralSecret>>,
    refused: Option<Arc<EphemeralSecret>>,
    /// Why the last try to list failed, and when. It stands for a while, so that a dead server holds up few lists.
    failed: Option<(Failure, tokio::time::Instant)>,
}

impl Session {
    pub(super) fn new(server: Arc<Server>) -> Arc<Self> {
        Arc::new(Self {
            server,
            state: Mutex::default(),
        })
    }

    /// It asks the server again when that has said that its list has changed, and after a new connection.
    pub(super) async fn tools(
        self: &Arc<Self>,
        services: &ProviderContext,
    ) -> Result<Vec<Arc<CustomTool>>> {
        let mut state = self.state.lock().await;
        if let Some(tools) = state
            .tools
            .clone()
            .filter(|_| state.link.as_ref().is_some_and(|link| link.is_current()))
        {
            return Ok(tools);
        }
        if let Some((failure, _)) = state
            .failed
            .clone()
            .filter(|(_, when)| when.elapsed() < link::TIMEOUT)
        {
            return Err(failure);
        }
        let mut tools = self.list(&mut state, services).await;
        if tools
            .as_ref()
            .is_err_and(|failure| failure.reason == Reason::Unauthorized)
            && state.refuse_token()
        {
            tools = self.list(&mut state, services).await;
        }
        let tools = tools.map_err(|failure| self.server.blame(failure));
        let silence = tools
            .as_ref()
            .err()
            .filter(|failure| failure.reason == Reason::TimedOut);
        state.failed = silence.map(|failure| (failure.clone(), tokio::time::Instant::now()));
        tools
    }

    async fn list(
        self: &Arc<Self>,
        state: &mut State,
        services: &ProviderContext,
    ) -> Result<Vec<Arc<CustomTool>>> {
        let (is_personal, link) = (
            self.is_personal(services),
            self.link(state, services).await?,
        );
        let (mut listed, mut seen) = (
            link.list().await.inspect_err(|_| state.link = None)?,
            HashSet::new(),
        );
        let were_any = !listed.is_empty();
        listed.retain(|tool| self.server.includes(&tool.name) && seen.insert(tool.name.clone()));
        if were_any && listed.is_empty() {
            return Err(Reason::Setup
                .because("its `include` matches none of its tools")
                .hint("the operator must correct that"));
        }
        let tools = Vec::from_iter(
            listed
                .into_iter()
                .map(|tool| self.adopt(tool, &link, services)),
        );
        state.tools = Some(tools.clone()).filter(|_| !is_personal);
        Ok(tools)
    }

    /// An end user's token is for one call, so neither a connection that has it nor what that lists is kept.
    fn is_personal(&self, services: &ProviderContext) -> bool {
        services.user_token.is_some()
            && self
                .server
                .address
                .access()
                .is_some_and(Access::is_of_end_user)
    }

    fn adopt(
        self: &Arc<Self>,
        tool: Tool,
        link: &Link,
        services: &ProviderContext,
    ) -> Arc<CustomTool> {
        let clean = |value: Value| {
            let mut value =
                serde_json::from_str(&without_hidden(&value.to_string())).unwrap_or_default();
            link.credential.hide_in_json(&mut value);
            services.secrets.redactor().json(&mut value);
            value
        };
        let schema = |schema: &rmcp::model::JsonObject| {
            Some(clean(schema.clone().into()))
                .filter(|schema| schema.to_string().len() <= MAX_SCHEMA)
        };
        let mut input = schema(&tool.input_schema)
            .filter(Value::is_object)
            .unwrap_or_else(|| serde_json::json!({}));
        input["type"] = "object".into();
        let description =
            clean(without_hidden(tool.description.as_deref().unwrap_or_default()).into());
        let description = format!(
            "{:.MAX_DESCRIPTION$}",
            description.as_str().unwrap_or_default().trim()
        );
        let declaration = Declaration::new(
            self.server.name_for(&tool.name),
            description,
            input,
            tool.output_schema.as_deref().and_then(schema),
        );
        self.server
            .custom(&tool.name, declaration, Arc::downgrade(self))
    }

    /// The one that it keeps, unless that has ended or its credential has changed.
    async fn link(&self, state: &mut State, services: &ProviderContext) -> Result<Arc<Link>> {
        let credential = match self.server.address.access() {
            Some(access) => {
                access
                    .credential(services, state.refused.take().as_ref())
                    .await?
            }
            None => Default::default(),
        };
        state.granted = credential.granted.clone();
        if let Some(link) = state
            .link
            .clone()
            .filter(|link| link.is_open() && link.credential.headers == credential.headers)
        {
            return Ok(link);
        }
        let link = Arc::new(Link::open(&self.server.address, credential, services).await?);
        if !self.is_personal(services) {
            (state.tools, state.link) = (None, Some(link.clone()));
        }
        Ok(link)
    }

    async fn call(
        &self,
        tool: &str,
        input: &Value,
        services: &ProviderContext,
    ) -> Result<CallToolResult, ActionError> {
        self.server
            .address
            .access()
            .into_iter()
            .try_for_each(|access| access.has_end_user(services))
            .map_err(ActionError::harmless)?;
        let link = self.link(&mut *self.state.lock().await, services).await;
        link.map_err(|failure| ActionError::harmless(self.server.blame(failure)))?
            .call(tool, input)
            .await
    }
}

impl State {
    /// Has the next connection get a new access token. Returns whether the last had one.
    fn refuse_token(&mut self) -> bool {
        self.refused = self.granted.take();
        self.refused.is_some()
    }
}

struct Remote {
    session: Weak<Session>,
    /// As its server has it.
    name: String,
    place: Location,
}

#[tonic::async_trait]
impl Action for Remote {
    fn location(&self) -> Location {
        self.place
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let changed = || {
            ActionError::harmless(
                Reason::StaleFile
                    .because("the operator has changed this tool")
                    .hint("make the call again"),
            )
        };
        let session = self.session.upgrade().ok_or_else(changed)?;
        // Wrong network settings fail the call even if a connection is still open.
        context.net()?;
        match session.call(&self.name, input, context).await {
            Err(action_error)
                if action_error.failure.reason == Reason::Unauthorized
                    && session.state.lock().await.refuse_token() =>
            {
                answer(session.call(&self.name, input, context).await?)
            }
            result => answer(result?),
        }
    }
}

fn answer(
    CallToolResult {
        content,
        structured_content,
        is_error,
        ..
    }: CallToolResult,
) -> Result<ActionOutput, ActionError> {
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for block in content {
        match block {
            ContentBlock::Text(block) => texts.push(block.text),
            ContentBlock::Image(image) if let Ok(data) = BASE64_STANDARD.decode(&image.data) => {
                images.push(Image {
                    media_type: format!("{:.40}", image.mime_type),
                    data: data.into(),
                })
            }
            ContentBlock::Resource(ref block)
                if let ResourceContents::TextResourceContents { text, .. } = &block.resource =>
            {
                texts.push(text.clone())
            }
            ContentBlock::ResourceLink(link) => texts.push(format!("{}: {}", link.name, link.uri)),
            _ => texts.push("[Content that is not text or an image is left out]".into()),
        }
    }
    let text =
        Some(texts.join("\n")).filter(|text| !text.is_empty() || structured_content.is_none());
    if is_error == Some(true) {
        let tool_output = text
            .or(structured_content.map(|value| value.to_string()))
            .unwrap_or_default();
        return Err(ActionError {
            tool_output,
            ..Reason::ToolFailed
                .because("the tool reported an error")
                .into()
        });
    }
    let of_text = |text: &String| {
        serde_json::from_str(text)
            .ok()
            .filter(|_| text.starts_with(['{', '[']))
            .unwrap_or_else(|| text.as_str().into())
    };
    Ok(ActionOutput {
        value: structured_content
            .or_else(|| text.as_ref().map(of_text))
            .unwrap_or_default(),
        text,
        http_status: None,
        images,
    })
}

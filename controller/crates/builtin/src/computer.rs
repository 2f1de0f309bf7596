//! `computer` and `computer_screenshot`.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{Reason, Result, controller::Image};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

const MAX_TEXT: usize = 10_000;
const MAX_STEPS: u32 = 50;

pub(crate) struct Computer;

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What to do.
    action: Action,
    /// Where, in pixels from the left. A click or a scroll without it happens where the pointer is.
    x: Option<u32>,
    /// In pixels from the top.
    y: Option<u32>,
    /// For drag: where to let go.
    to_x: Option<u32>,
    /// For drag: where to let go.
    to_y: Option<u32>,
    /// For scroll: which way. By default, down.
    direction: Option<Direction>,
    /// For scroll: how many steps of the wheel, up to 50. By default, 3.
    amount: Option<u32>,
    /// For type: the text. A line break presses Enter.
    text: Option<String>,
    /// For key: such as Enter, Escape, Tab, PageDown, F5 or ctrl+shift+t.
    key: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    Click,
    DoubleClick,
    RightClick,
    Move,
    Drag,
    Scroll,
    Type,
    Key,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Direction {
    Up,
    Down,
    Left,
    Right,
}

impl Tool for Computer {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Uses the mouse and the keyboard of the sandbox's desktop. Start programs with bash, in the \
            background, and look with computer_screenshot before and after. Click a field before you type in it.";
        ToolMetadata::new("computer", description, Safety::Execute)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        let (needs, takes) = match input.action {
            Action::Click | Action::DoubleClick | Action::RightClick => ("", "x y"),
            Action::Move => ("x y", ""),
            Action::Drag => ("x y to_x to_y", ""),
            Action::Scroll => ("", "x y direction amount"),
            Action::Type => ("text", ""),
            Action::Key => ("key", ""),
        };
        let mut fields = json!(input).as_object().cloned().unwrap_or_default();
        let action = fields.shift_remove("action").unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        let all = Vec::from_iter(needs.split_whitespace().chain(takes.split_whitespace()));
        let problem = match (
            needs
                .split_whitespace()
                .find(|name| !fields.contains_key(*name)),
            fields.keys().find(|name| !all.contains(&name.as_str())),
        ) {
            (Some(name), _) => format!("{action} needs {name}"),
            (_, Some(name)) => format!("{action} takes no {name}"),
            _ if input.x.is_some() != input.y.is_some() => "x and y go together".into(),
            _ if input
                .amount
                .is_some_and(|steps| !(1..=MAX_STEPS).contains(&steps)) =>
            {
                format!("amount must be from 1 to {MAX_STEPS}")
            }
            _ if input
                .text
                .iter()
                .chain(&input.key)
                .any(|text| text.is_empty() || text.len() > MAX_TEXT) =>
            {
                "the text is empty, or longer than 10,000 bytes".into()
            }
            _ => {
                return Ok(Intent::bare(
                    Effect::Execute,
                    format!("{} {}", action.as_str().unwrap_or_default(), json!(fields)),
                ));
            }
        };
        Err(Reason::InvalidInput
            .because(problem)
            .hint(format!("its fields are: {}", all.join(", "))))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let action = json!(permit.plan());
        context.refuse_secrets(&action.to_string())?;
        context.daemon().await?.desktop(&action).await?;
        output.note("Done. computer_screenshot shows what came of it");
        Ok(ToolOutcome::new("done", json!({})))
    }
}

pub(crate) struct ComputerScreenshot;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("properties" = {}))]
pub(crate) struct Nothing {}

impl Tool for ComputerScreenshot {
    type Input = Nothing;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Shows the sandbox's desktop as an image. Its pixels are the x and y that computer takes.";
        ToolMetadata::new("computer_screenshot", description, Safety::Read)
    }

    fn intent(&self, _: &Nothing, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Read, ""))
    }

    async fn run(
        &self,
        _: Permit<Nothing>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let png = context
            .daemon()
            .await?
            .desktop(&json!({"action": "screenshot"}))
            .await?;
        let side = |start: usize| {
            Some(u32::from_be_bytes(
                *png.strip_prefix(b"\x89PNG")?.get(start..)?.first_chunk()?,
            ))
        };
        let (width, height) = side(12).zip(side(16)).ok_or_else(|| {
            Reason::Unavailable
                .because("the desktop gave no image")
                .hint("try again")
        })?;
        output.note(format!("A screenshot of {width} by {height} pixels"));
        let images = vec![Image {
            media_type: "image/png".into(),
            data: png.into(),
        }];
        Ok(ToolOutcome {
            images,
            ..ToolOutcome::new("taken", json!({"width": width, "height": height}))
        })
    }
}

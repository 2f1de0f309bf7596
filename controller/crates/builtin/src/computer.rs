//! `computer` and `computer_screenshot`: control the sandbox's desktop through its daemon.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{Reason, Result, controller::Image};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const MAX_TEXT_BYTES: usize = 10_000;
const MAX_SCROLL_STEPS: u32 = 50;

pub(crate) struct Computer;

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What to do.
    action: Action,
    /// Pixels from the left. If omitted, a click or scroll happens at the pointer.
    x: Option<u32>,
    /// Pixels from the top.
    y: Option<u32>,
    /// For drag: the end point's x.
    to_x: Option<u32>,
    /// For drag: the end point's y.
    to_y: Option<u32>,
    /// For scroll: the direction. Defaults to down.
    direction: Option<Direction>,
    /// For scroll: the number of wheel steps, up to 50. Defaults to 3.
    amount: Option<u32>,
    /// For type: the text. A line break presses Enter.
    text: Option<String>,
    /// For key: a key such as Enter, Escape, Tab, PageDown, F5 or ctrl+shift+t.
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

impl Action {
    fn required_fields(self) -> &'static [&'static str] {
        match self {
            Self::Click | Self::DoubleClick | Self::RightClick | Self::Scroll => &[],
            Self::Move => &["x", "y"],
            Self::Drag => &["x", "y", "to_x", "to_y"],
            Self::Type => &["text"],
            Self::Key => &["key"],
        }
    }

    fn allowed_fields(self) -> &'static [&'static str] {
        match self {
            Self::Click | Self::DoubleClick | Self::RightClick => &["x", "y"],
            Self::Scroll => &["x", "y", "direction", "amount"],
            Self::Move | Self::Drag | Self::Type | Self::Key => self.required_fields(),
        }
    }
}

impl Input {
    /// Checks that the fields suit the action. `given` has the fields that are set, other than `action`.
    fn validate(&self, given: &Map<String, Value>) -> Result<()> {
        let action = json!(self.action);
        let allowed = self.action.allowed_fields();
        let invalid = |problem: String| {
            Reason::InvalidInput
                .because(problem)
                .hint(format!("its fields are: {}", allowed.join(", ")))
        };
        for name in self.action.required_fields() {
            if !given.contains_key(*name) {
                return Err(invalid(format!("{action} needs {name}")));
            }
        }
        for name in given.keys() {
            if !allowed.contains(&name.as_str()) {
                return Err(invalid(format!("{action} takes no {name}")));
            }
        }
        if self.x.is_some() != self.y.is_some() {
            return Err(invalid("x and y go together".into()));
        }
        if let Some(steps) = self.amount
            && !(1..=MAX_SCROLL_STEPS).contains(&steps)
        {
            return Err(invalid(format!(
                "amount must be from 1 to {MAX_SCROLL_STEPS}"
            )));
        }
        for text in [&self.text, &self.key].into_iter().flatten() {
            if text.is_empty() || text.len() > MAX_TEXT_BYTES {
                return Err(invalid(
                    "the text is empty, or longer than 10,000 bytes".into(),
                ));
            }
        }
        Ok(())
    }
}

impl Tool for Computer {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Controls the mouse and keyboard of the sandbox's desktop. Start programs in the \
            background with bash. Call computer_screenshot before and after acting. Click a field before typing in \
            it.";
        ToolMetadata::new("computer", description, Safety::Execute)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        let mut fields = json!(input).as_object().cloned().unwrap_or_default();
        let action = fields.shift_remove("action").unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        input.validate(&fields)?;
        let action = action.as_str().unwrap_or_default();
        let summary = format!("{action} {}", json!(fields));
        Ok(Intent::bare(Effect::Execute, summary))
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
pub(crate) struct ScreenshotInput {}

impl Tool for ComputerScreenshot {
    type Input = ScreenshotInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Takes a screenshot of the sandbox's desktop. Its pixel coordinates are the x and y for \
            computer.";
        ToolMetadata::new("computer_screenshot", description, Safety::Read)
    }

    fn intent(&self, _: &ScreenshotInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Read, ""))
    }

    async fn run(
        &self,
        _: Permit<ScreenshotInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let png = context
            .daemon()
            .await?
            .desktop(&json!({"action": "screenshot"}))
            .await?;
        let (width, height) = png_dimensions(&png).ok_or_else(|| {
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

/// Reads the width and height from a PNG's header.
fn png_dimensions(png: &[u8]) -> Option<(u32, u32)> {
    if !png.starts_with(b"\x89PNG") {
        return None;
    }
    let width = png.get(16..20)?.try_into().ok()?;
    let height = png.get(20..24)?.try_into().ok()?;
    Some((u32::from_be_bytes(width), u32::from_be_bytes(height)))
}

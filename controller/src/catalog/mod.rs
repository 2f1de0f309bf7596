//! The tools that a sandbox offers, and the one path that every [`call`] of them takes.

mod call;
mod result;

use futures_util::future::BoxFuture;
use sandboxd_proto::{Reason, Result, controller};

pub(crate) use self::{
    call::{Call, Caller, MAX_ARGUMENTS},
    result::{cut_off, pending},
};
use crate::{
    builtin::{results, todos, workspace},
    config,
    tool::{self, Done, Output, Safety, Tool},
};

/// A [`Tool`] without its types.
trait Listed: Send + Sync {
    fn name(&self) -> &'static str;
    fn shown(&self) -> usize;
    fn describe(&self) -> controller::Tool;
    fn call<'a>(&'a self, call: &'a mut Call<'_>, output: &'a mut Output) -> BoxFuture<'a, Result<Done>>;
}

impl<T: Tool> Listed for T {
    fn name(&self) -> &'static str {
        T::NAME
    }

    fn shown(&self) -> usize {
        T::SHOWN
    }

    fn describe(&self) -> controller::Tool {
        let safety = match T::SAFETY {
            Safety::Read => "read",
            Safety::Write => "write",
            Safety::Execute => "execute",
        };
        controller::Tool {
            name: T::NAME.into(),
            description: T::DESCRIPTION.into(),
            input_schema_json: tool::input_schema::<T::Input>().to_string(),
            safety: safety.into(),
        }
    }

    fn call<'a>(&'a self, call: &'a mut Call<'_>, output: &'a mut Output) -> BoxFuture<'a, Result<Done>> {
        Box::pin(call.steps(self, output))
    }
}

/// Each profile option turns on its tools, and nothing else is offered.
pub(crate) struct Catalog(Vec<&'static dyn Listed>);

impl Catalog {
    pub(crate) fn new(has_sandbox: bool) -> Self {
        use workspace::{Bash, Edit, Glob, Grep, Ls, Process, Read, Write};
        let mut tools: Vec<&'static dyn Listed> = Vec::new();
        if has_sandbox {
            tools.extend([&Bash as &dyn Listed, &Process, &Read, &Write, &Edit, &Ls, &Glob, &Grep]);
        }
        tools.extend([&results::ReadToolResult as &dyn Listed, &todos::TodoWrite]);
        Self(tools)
    }

    pub(crate) fn describe(&self) -> Vec<controller::Tool> {
        self.0.iter().map(|tool| tool.describe()).collect()
    }

    fn find(&self, name: &str) -> Result<&'static dyn Listed> {
        self.0.iter().copied().find(|tool| tool.name() == name).ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(|tool| tool.name()).collect();
            let guess = config::closest(name, names.iter().copied()).map(|name| format!("did you mean {name}? "));
            let hint = format!("{}the tools are: {}", guess.unwrap_or_default(), names.join(", "));
            Reason::NotFound.because(format!("there is no tool {name:?} here")).hint(hint)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn every_schema_is_a_flat_closed_object_with_described_fields() {
        for tool in Catalog::new(true).describe() {
            let schema: Value = serde_json::from_str(&tool.input_schema_json).unwrap();
            assert_eq!(
                (&schema["type"], &schema["additionalProperties"]),
                (&"object".into(), &false.into()),
                "{}",
                tool.name
            );
            for keyword in ["$ref", "$defs", "oneOf", "anyOf", "allOf"] {
                assert!(!tool.input_schema_json.contains(keyword), "{} has {keyword}", tool.name);
            }
            for (name, field) in schema["properties"].as_object().unwrap() {
                assert!(field["type"].is_string() && field["description"].is_string(), "{}.{name}", tool.name);
            }
        }
    }
}

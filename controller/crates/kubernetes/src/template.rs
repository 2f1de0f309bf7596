//! Loads and validates the operator's pod template.

use std::{fs, path::Path};

use sandboxctl_config::KubernetesSettings;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::{Value, json};

use crate::{
    json::{find_named, items},
    manifest::{HELPER_CONTAINER, MAIN_CONTAINER},
};

/// Loads `kubernetes.pod_template`: a table, or the name of a YAML file beside `config_file`.
pub(crate) fn load(settings: &KubernetesSettings, config_file: &Path) -> Result<Value> {
    let template = match &settings.pod_template {
        None => json!({}),
        Some(Value::String(file)) => read_yaml(&config_file.with_file_name("").join(file))?,
        Some(table) => table.clone(),
    };
    validate(&template)?;
    Ok(template)
}

/// The template's container of this name.
pub(crate) fn container<'a>(template: &'a Value, name: &str) -> Option<&'a Value> {
    find_named(&template["spec"]["containers"], name)
}

fn read_yaml(path: &Path) -> Result<Value> {
    let bytes = fs::read(path)
        .map_err(|error| Failure::io(format_args!("read {}", path.display()), error))?;
    let invalid = |cause: &str| {
        Reason::Setup
            .because(format!("cannot read {}: {cause}", path.display()))
            .hint("save it as YAML in UTF-8")
    };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(invalid("it is not UTF-8"));
    }
    serde_saphyr::from_str(&text).map_err(|error| invalid(&error.to_string()))
}

fn validate(template: &Value) -> Result<()> {
    if !is_pod(template) {
        return Err(Reason::Setup
            .because("the pod template is not a pod")
            .hint("give it `metadata` and `spec`, with a name for each container and volume"));
    }
    for container in items(&template["spec"]["containers"]) {
        validate_container(container)?;
    }
    for key in ["hostPID", "shareProcessNamespace"] {
        if template["spec"][key] == true {
            return Err(Reason::Setup
                .because(format!("the pod template sets {key}, and the daemon must be its container's first process"))
                .hint("remove that"));
        }
    }
    Ok(())
}

fn is_pod(template: &Value) -> bool {
    let Some(fields) = template.as_object() else {
        return false;
    };
    let has_pod_fields = fields.iter().all(|(key, value)| match key.as_str() {
        "metadata" | "spec" => value.is_object(),
        "apiVersion" | "kind" => true,
        _ => false,
    });
    let lists = ["containers", "initContainers", "volumes"];
    has_pod_fields
        && lists
            .iter()
            .all(|key| template["spec"].get(key).is_none_or(is_named_list))
}

fn is_named_list(value: &Value) -> bool {
    value.is_array() && items(value).all(|item| item["name"].is_string())
}

fn validate_container(container: &Value) -> Result<()> {
    let name = &container["name"];
    if name == MAIN_CONTAINER {
        for key in ["image", "command", "args", "workingDir"] {
            if container.get(key).is_some() {
                return Err(Reason::Setup
                    .because(format!(
                        "the pod template sets the `{key}` of the sandbox's container"
                    ))
                    .hint("remove that; the profile decides it"));
            }
        }
    } else if name != HELPER_CONTAINER && !container["image"].is_string() {
        return Err(Reason::Setup
            .because(format!(
                "the pod template has no image for its container {name}"
            ))
            .hint("to change the sandbox's own container, name it `sandbox`"));
    }
    Ok(())
}

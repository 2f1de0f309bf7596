//! Helpers for Kubernetes objects as untyped JSON.

use serde_json::Value;

/// The items of an array. Any other value has none.
pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The item of an array whose `name` is `name`.
pub(crate) fn find_named<'a>(array: &'a Value, name: &str) -> Option<&'a Value> {
    items(array).find(|item| item["name"] == name)
}

/// The text of a string. Any other value is empty.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Merges `overlay` into `base`: objects by key, and arrays of objects by `mountPath` or else `name`.
/// Any other value replaces the one in `base`.
pub(crate) fn merge(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (name, value) in overlay {
                merge(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(overlay)) if base.iter().any(Value::is_object) => {
            for item in overlay {
                let key = merge_key(&item);
                match base
                    .iter_mut()
                    .find(|existing| key.is_some() && merge_key(existing) == key)
                {
                    Some(existing) => merge(existing, item),
                    None => base.push(item),
                }
            }
        }
        (base, overlay) => *base = overlay,
    }
}

fn merge_key(item: &Value) -> Option<&Value> {
    item.get("mountPath").or(item.get("name"))
}

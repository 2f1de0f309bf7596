//! The `#[tool]` attribute. Use it as `sandboxctl::tool`.

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::{
    Attribute, Error, Expr, FnArg, ItemFn, Lit, LitStr, Meta, Pat, ReturnType, Type, ext::IdentExt,
};

/// Turns a function into one of the same name that takes nothing and returns a `FunctionTool`.
///
/// The doc comment is the tool's description, and each parameter is a field of the input, described by its own doc
/// comment. An `Option` may be left out. A return type that is named `Result` is unwrapped, and its error goes to the
/// model. A function that is not `async` runs on a thread that may block.
///
/// The options are `name = "..."`, `description = "..."`, `safety = "read" | "write" | "destructive"` and
/// `requires_approval`.
#[proc_macro_attribute]
pub fn tool(options: TokenStream, function: TokenStream) -> TokenStream {
    expand(options, function)
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn expand(options: TokenStream, function: TokenStream) -> syn::Result<proc_macro2::TokenStream> {
    let mut function: ItemFn = syn::parse(function)?;
    let function_name = function.sig.ident.clone();
    let visibility = function.vis.clone();
    let (docs, other_attributes): (Vec<_>, Vec<_>) = std::mem::take(&mut function.attrs)
        .into_iter()
        .partition(|attribute| attribute.path().is_ident("doc"));
    let mut name = function_name.unraw().to_string();
    let mut description = text_of(&docs);
    let mut settings = Vec::new();
    let option_parser = syn::meta::parser(|option| {
        let text = || option.value()?.parse::<LitStr>().map(|text| text.value());
        match option.path.require_ident()?.to_string().as_str() {
            "name" => name = text()?,
            "description" => description = text()?,
            "requires_approval" => settings.push(quote!(.requires_approval())),
            "safety" => {
                let safety = match text()?.as_str() {
                    "read" => quote!(Read),
                    "write" => quote!(Write),
                    "destructive" => quote!(Destructive),
                    _ => return Err(option.error(r#"safety is "read", "write" or "destructive""#)),
                };
                settings.push(quote!(.safety(::sandboxctl::ToolSafety::#safety)));
            }
            _ => {
                return Err(
                    option.error("the options are name, description, safety and requires_approval")
                );
            }
        }
        Ok(())
    });
    syn::parse::Parser::parse(option_parser, options)?;
    if description.is_empty() {
        return Err(Error::new_spanned(
            &function_name,
            "a tool needs a doc comment, which tells the model what it does",
        ));
    }
    if !function.sig.generics.params.is_empty() {
        return Err(Error::new_spanned(
            &function.sig.generics,
            "a tool cannot be generic",
        ));
    }

    let mut fields = Vec::new();
    let mut names = Vec::new();
    for parameter in &mut function.sig.inputs {
        let FnArg::Typed(parameter) = parameter else {
            return Err(Error::new_spanned(
                parameter,
                "a tool takes no self; for state, use FunctionTool::new with a closure",
            ));
        };
        let is_borrowed = matches!(*parameter.ty, Type::Reference(_));
        let field = match &*parameter.pat {
            Pat::Ident(pattern) if !is_borrowed => &pattern.ident,
            _ => {
                return Err(Error::new_spanned(
                    parameter,
                    "a tool's parameter is a name with an owned type, such as `city: String`",
                ));
            }
        };
        let attributes = std::mem::take(&mut parameter.attrs);
        let kind = &parameter.ty;
        fields.push(quote!(#(#attributes)* #field: #kind));
        names.push(field.clone());
    }
    let inner = format_ident!("__{}", function_name);
    let call = quote!(#inner(#(input.#names),*));
    let call = if function.sig.asyncness.is_some() {
        quote!(#call.await)
    } else {
        quote!(::sandboxctl::unblocked(move || #call).await)
    };
    let outcome = match &function.sig.output {
        ReturnType::Type(_, kind) if is_result(kind) => call,
        _ => quote!(::core::result::Result::Ok::<_, ::core::convert::Infallible>(#call)),
    };
    function.sig.ident = inner;
    function.vis = syn::Visibility::Inherited;
    function.attrs = other_attributes;
    Ok(quote! {
        #(#docs)*
        #visibility fn #function_name() -> ::sandboxctl::FunctionTool {
            #[derive(::sandboxctl::serde::Deserialize, ::sandboxctl::schemars::JsonSchema)]
            #[serde(crate = "::sandboxctl::serde", deny_unknown_fields)]
            #[schemars(crate = "::sandboxctl::schemars")]
            struct __Input { #(#fields),* }

            #function

            ::sandboxctl::FunctionTool::new(#name, #description, |#[allow(unused_variables)] input: __Input| async move { #outcome })
                #(#settings)*
        }
    })
}

fn is_result(kind: &Type) -> bool {
    let Type::Path(kind) = kind else { return false };
    kind.path
        .segments
        .last()
        .is_some_and(|last| last.ident == "Result")
}

/// Joins the lines of a doc comment.
fn text_of(docs: &[Attribute]) -> String {
    let mut lines = Vec::new();
    for attribute in docs {
        if let Meta::NameValue(pair) = &attribute.meta
            && let Expr::Lit(literal) = &pair.value
            && let Lit::Str(text) = &literal.lit
        {
            lines.push(text.value().trim().to_owned());
        }
    }
    lines.join("\n").trim().to_owned()
}

//! The `#[tool]` attribute. Use it as `sandboxctl::tool`.

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::{
    Attribute, Error, Expr, FnArg, ItemFn, Lit, LitStr, Meta, Pat, ReturnType, Type, ext::IdentExt,
};

/// Turns a function into one of the same name that takes nothing and returns a `FunctionTool`.
///
/// Its doc comment is the tool's description, and each parameter is a field of the input, described by its own doc comment.
/// An `Option` may be left out. A return type that is named `Result` is unwrapped, and its error goes to the model. A
/// function that is not `async` runs on a thread that may block.
///
/// Its options are `name = "..."`, `description = "..."`, `safety = "read" | "write" | "destructive"` and
/// `requires_approval`.
#[proc_macro_attribute]
pub fn tool(options: TokenStream, function: TokenStream) -> TokenStream {
    expand(options, function)
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn expand(options: TokenStream, function: TokenStream) -> syn::Result<proc_macro2::TokenStream> {
    let mut function: ItemFn = syn::parse(function)?;
    let (own_name, visibility) = (function.sig.ident.clone(), function.vis.clone());
    let (docs, others) = std::mem::take(&mut function.attrs)
        .into_iter()
        .partition::<Vec<_>, _>(|attribute| attribute.path().is_ident("doc"));
    let (mut name, mut description, mut settings) =
        (own_name.unraw().to_string(), text_of(&docs), Vec::new());
    let read = syn::meta::parser(|option| {
        let text = || option.value()?.parse::<LitStr>().map(|text| text.value());
        match option.path.require_ident()?.to_string().as_str() {
            "name" => name = text()?,
            "description" => description = text()?,
            "requires_approval" => settings.push(quote!(.requires_approval())),
            "safety" => settings.push(match text()?.as_str() {
                "read" => quote!(.safety(::sandboxctl::ToolSafety::Read)),
                "write" => quote!(.safety(::sandboxctl::ToolSafety::Write)),
                "destructive" => quote!(.safety(::sandboxctl::ToolSafety::Destructive)),
                _ => return Err(option.error(r#"safety is "read", "write" or "destructive""#)),
            }),
            _ => {
                return Err(
                    option.error("the options are name, description, safety and requires_approval")
                );
            }
        }
        Ok(())
    });
    syn::parse::Parser::parse(read, options)?;
    if description.is_empty() {
        return Err(Error::new_spanned(
            &own_name,
            "a tool needs a doc comment, which tells the model what it does",
        ));
    }
    if !function.sig.generics.params.is_empty() {
        return Err(Error::new_spanned(
            &function.sig.generics,
            "a tool cannot be generic",
        ));
    }

    let (mut fields, mut names) = (Vec::new(), Vec::new());
    for parameter in &mut function.sig.inputs {
        let FnArg::Typed(parameter) = parameter else {
            return Err(Error::new_spanned(
                parameter,
                "a tool takes no self; for state, use FunctionTool::new with a closure",
            ));
        };
        let (Pat::Ident(pattern), false) =
            (&*parameter.pat, matches!(*parameter.ty, Type::Reference(_)))
        else {
            return Err(Error::new_spanned(
                parameter,
                "a tool's parameter is a name with an owned type, such as `city: String`",
            ));
        };
        let (attributes, field, kind) = (
            std::mem::take(&mut parameter.attrs),
            &pattern.ident,
            &parameter.ty,
        );
        fields.push(quote!(#(#attributes)* #field: #kind));
        names.push(field.clone());
    }
    let inner = format_ident!("__{}", own_name);
    let call = quote!(#inner(#(input.#names),*));
    let call = if function.sig.asyncness.is_some() {
        quote!(#call.await)
    } else {
        quote!(::sandboxctl::unblocked(move || #call).await)
    };
    let is_result = |kind: &Type| matches!(kind, Type::Path(kind) if kind.path.segments.last().is_some_and(|last| last.ident == "Result"));
    let outcome = match &function.sig.output {
        ReturnType::Type(_, kind) if is_result(kind) => call,
        _ => quote!(::core::result::Result::Ok::<_, ::core::convert::Infallible>(#call)),
    };
    (function.sig.ident, function.vis, function.attrs) =
        (inner, syn::Visibility::Inherited, others);
    Ok(quote! {
        #(#docs)*
        #visibility fn #own_name() -> ::sandboxctl::FunctionTool {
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

fn text_of(docs: &[Attribute]) -> String {
    let line = |attribute: &Attribute| match &attribute.meta {
        Meta::NameValue(pair)
            if let Expr::Lit(syn::ExprLit {
                lit: Lit::Str(text),
                ..
            }) = &pair.value =>
        {
            Some(text.value().trim().to_owned())
        }
        _ => None,
    };
    Vec::from_iter(docs.iter().filter_map(line))
        .join("\n")
        .trim()
        .into()
}

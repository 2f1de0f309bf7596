//! `token`.

use sandboxctl_config::Span;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest},
};

use super::{args::Token, display};

pub(super) async fn token(client: &Client, command: Token) -> Result<()> {
    let mut tokens = client.tokens();
    match command {
        Token::Create {
            role,
            sandbox,
            name,
            ttl,
        } => {
            let request = CreateTokenRequest {
                role,
                sandbox,
                name: name.unwrap_or_default(),
                ttl_ms: ttl.map(Span).map(Span::ms),
            };
            display::line(&tokens.create_token(request).await?.into_inner().secret);
        }
        Token::Ls(listing) => {
            let rows = tokens
                .list_tokens(ListTokensRequest {})
                .await?
                .into_inner()
                .tokens
                .into_iter()
                .map(|token| {
                    let (created, expires) = (
                        display::time(token.created_ms),
                        token.expires_ms.map(display::time),
                    );
                    [
                        Some(token.id),
                        Some(token.name),
                        Some(token.role),
                        token.team,
                        token.sandbox,
                        Some(created),
                        expires,
                    ]
                });
            display::records(
                [
                    "id", "name", "role", "team", "sandbox", "created", "expires",
                ],
                rows,
                listing,
            );
        }
        Token::Revoke { token } => drop(tokens.revoke_token(RevokeTokenRequest { token }).await?),
    }
    Ok(())
}

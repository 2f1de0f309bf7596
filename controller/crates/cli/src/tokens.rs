//! The `token` commands.

use sandboxctl_config::DurationSetting;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest},
};

use crate::{
    args::{OutputOptions, Token},
    display,
};

pub(crate) async fn run(client: &Client, command: Token) -> Result<()> {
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
                ttl_ms: ttl.map(|ttl| DurationSetting(ttl).ms()),
            };
            let response = client.tokens().create_token(request).await?;
            display::line(&response.into_inner().secret);
        }
        Token::Ls(listing) => list(client, listing).await?,
        Token::Revoke { token } => {
            let request = RevokeTokenRequest { token };
            client.tokens().revoke_token(request).await?;
        }
    }
    Ok(())
}

async fn list(client: &Client, listing: OutputOptions) -> Result<()> {
    let response = client.tokens().list_tokens(ListTokensRequest {}).await?;
    let fields = [
        "id", "name", "role", "team", "sandbox", "created", "expires",
    ];
    let rows = response.into_inner().tokens.into_iter().map(|token| {
        [
            Some(token.id),
            Some(token.name),
            Some(token.role),
            token.team,
            token.sandbox,
            Some(display::time(token.created_ms)),
            token.expires_ms.map(display::time),
        ]
    });
    display::records(fields, rows, listing);
    Ok(())
}

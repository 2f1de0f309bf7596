//! The bearer tokens of TCP clients. Only their hashes are kept, so the time that a lookup takes reveals nothing either.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config::parse_choice;
use sandboxctl_host::{
    id::new_id,
    lock,
    principal::{self, Principal, Role},
    store::{Store, TokenRow},
    time::{add_ms, now_ms},
};
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Reason, Result,
    controller::{CreateTokenRequest, Token},
};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

/// Lets scanners for leaked secrets recognize a token.
const SECRET_PREFIX: &str = "sbxc_";
/// Expiry is checked at least this often, because the clock may be set or the machine may sleep.
const MAX_EXPIRY_WAIT_MS: i64 = 60_000;

/// By the hash of the secret.
type Grants = HashMap<String, Arc<Grant>>;

pub(crate) struct Tokens {
    store: Arc<Store>,
    grants: Mutex<Grants>,
}

/// A token, and the principal that it stands for.
pub struct Grant {
    pub principal: Principal,
    token: Token,
    /// Also cancelled when the token that created this one is revoked.
    revoked: CancellationToken,
}

impl Grant {
    /// Completes when the token is revoked or expires.
    pub async fn ended(&self) {
        while !self.has_ended() {
            let left_ms = match self.token.expires_ms {
                Some(expires_ms) => expires_ms - now_ms(),
                None => i64::MAX,
            };
            let wait = Duration::from_millis(left_ms.clamp(1, MAX_EXPIRY_WAIT_MS) as u64);
            let _ = tokio::time::timeout(wait, self.revoked.cancelled()).await;
        }
    }

    fn has_ended(&self) -> bool {
        self.revoked.is_cancelled() || self.has_expired()
    }

    fn has_expired(&self) -> bool {
        self.token
            .expires_ms
            .is_some_and(|expires_ms| expires_ms <= now_ms())
    }

    /// An operator sees all tokens of their teams, and an orchestrator only those of callers.
    fn is_visible_to(&self, viewer: &Principal) -> bool {
        let sees_team = match &self.principal.team {
            Some(team) => viewer.sees_team(team),
            None => viewer.team.is_none(),
        };
        sees_team && (viewer.role == Role::Operator || self.principal.role == Role::Caller)
    }
}

impl Tokens {
    pub(crate) fn open(store: Arc<Store>) -> Result<Self> {
        let mut grants = Grants::new();
        for row in store.tokens()? {
            insert_grant(&mut grants, row)?;
        }
        Ok(Self {
            store,
            grants: Mutex::new(grants),
        })
    }

    pub(crate) fn authenticate(&self, secret: &str) -> Result<Arc<Grant>> {
        match lock(&self.grants).get(&hash(secret)) {
            Some(grant) if !grant.has_ended() => Ok(grant.clone()),
            _ => Err(Reason::Unauthorized
                .because("the token is missing, wrong, expired or revoked")
                .hint("send one from `sandboxctl token create`, with --token-file or as `authorization: Bearer TOKEN`")),
        }
    }

    /// Returns the new token and its secret.
    ///
    /// `sandbox` is the one that the request names. The new token expires no later than the principal's own.
    pub(crate) fn create(
        &self,
        principal: &Principal,
        request: CreateTokenRequest,
        sandbox: Option<&Sandbox>,
    ) -> Result<(Token, String)> {
        let role: Role = parse_choice("role", &request.role)?;
        if role != Role::Caller {
            principal.require_role(Role::Operator, "make tokens for others than callers")?;
        }
        let team = team_of_new_token(principal, role, sandbox)?;
        let id = new_id(6)?;
        let secret = format!("{SECRET_PREFIX}{}", new_id(32)?);
        let now = now_ms();
        let name = if request.name.is_empty() {
            id.clone()
        } else {
            request.name
        };
        principal::validate_name("token", &name)?;

        let mut grants = lock(&self.grants);
        let requested_expiry = request.ttl_ms.map(|ttl| add_ms(now, ttl));
        let parent = find_by_id(&grants, principal.token.as_deref());
        let parent_expiry = parent.and_then(|parent| parent.token.expires_ms);
        let expires_ms = match (requested_expiry, parent_expiry) {
            (Some(requested), Some(parent)) => Some(requested.min(parent)),
            (requested, parent) => requested.or(parent),
        };
        let token = Token {
            id,
            name,
            role: role.to_string(),
            team,
            sandbox: sandbox.map(|sandbox| sandbox.id.clone()),
            created_ms: now,
            expires_ms,
        };
        let row = TokenRow {
            token: token.clone(),
            hash: hash(&secret),
            parent: principal.token.clone(),
        };
        self.store.add_token(&row)?;
        insert_grant(&mut grants, row)?;
        Ok((token, secret))
    }

    /// Oldest first.
    pub(crate) fn list(&self, principal: &Principal) -> Vec<Token> {
        let mut tokens =
            self.matching(|grant| grant.is_visible_to(principal) && !grant.has_ended());
        tokens.sort_by_key(|token| token.created_ms);
        tokens
    }

    /// Returns the token that was revoked.
    pub(crate) fn revoke(&self, principal: &Principal, id_or_name: &str) -> Result<Token> {
        let mut tokens =
            self.matching(|grant| grant.is_visible_to(principal) && !grant.has_expired());
        // An ID wins over a name. Whoever creates tokens chooses their names, and must not be able to shadow an ID.
        if tokens.iter().any(|token| token.id == id_or_name) {
            tokens.retain(|token| token.id == id_or_name);
        } else {
            tokens.retain(|token| token.name == id_or_name);
        }
        let hint = "`sandboxctl token ls` lists them with their IDs";
        match &tokens[..] {
            // The message does not repeat what was given, which may be the token's secret.
            [] => Err(Reason::NotFound
                .because("no token has that ID or name")
                .hint(hint)),
            [token] => {
                self.remove_where(|grant| grant.token.id == token.id)?;
                Ok(token.clone())
            }
            _ => Err(Reason::AmbiguousMatch
                .because(format!("several tokens are named {id_or_name}"))
                .hint(hint)),
        }
    }

    /// Deletes the tokens that have ended, or whose sandbox is gone.
    pub(crate) fn prune(&self, sandbox_exists: impl Fn(&str) -> bool) -> Result<()> {
        self.remove_where(|grant| {
            let sandbox = grant.principal.sandbox.as_deref();
            grant.has_ended() || sandbox.is_some_and(|id| !sandbox_exists(id))
        })
    }

    fn matching(&self, predicate: impl Fn(&Grant) -> bool) -> Vec<Token> {
        let grants = lock(&self.grants);
        let matching = grants.values().filter(|grant| predicate(grant));
        matching.map(|grant| grant.token.clone()).collect()
    }

    fn remove_where(&self, predicate: impl Fn(&Grant) -> bool) -> Result<()> {
        let mut grants = lock(&self.grants);
        for grant in grants.values().filter(|grant| predicate(grant)) {
            grant.revoked.cancel();
            self.store
                .remove_token(&grant.token.id)
                .map_err(|failure| {
                    failure.hint("it works again after a restart; revoke it again before that")
                })?;
        }
        grants.retain(|_, grant| !grant.revoked.is_cancelled());
        Ok(())
    }
}

/// `None` stands for every team.
fn team_of_new_token(
    creator: &Principal,
    role: Role,
    sandbox: Option<&Sandbox>,
) -> Result<Option<String>> {
    match (role, sandbox) {
        (Role::Caller, Some(sandbox)) => Ok(Some(sandbox.team().to_owned())),
        (Role::Orchestrator, None) => Ok(Some(creator.own_team().to_owned())),
        (Role::Operator, None) => Ok(creator.team.clone()),
        (Role::Caller, None) => Err(Reason::InvalidInput
            .because("a token with the role caller requires a sandbox")
            .hint("add --sandbox ID")),
        (_, Some(_)) => Err(Reason::InvalidInput
            .because(format!(
                "a token with the role {role} cannot be limited to one sandbox"
            ))
            .hint("leave out --sandbox, or use --role caller")),
    }
}

fn find_by_id<'a>(grants: &'a Grants, id: Option<&str>) -> Option<&'a Arc<Grant>> {
    let id = id?;
    grants.values().find(|grant| grant.token.id == id)
}

fn insert_grant(grants: &mut Grants, row: TokenRow) -> Result<()> {
    let token = row.token;
    let principal = Principal {
        role: parse_choice("role", &token.role)?,
        owns_host: token.team.is_none(),
        team: token.team.clone(),
        sandbox: token.sandbox.clone(),
        token: Some(token.id.clone()),
        ..Principal::default()
    };
    let revoked = match find_by_id(grants, row.parent.as_deref()) {
        Some(parent) => parent.revoked.child_token(),
        None => CancellationToken::new(),
    };
    grants.insert(
        row.hash,
        Arc::new(Grant {
            principal,
            token,
            revoked,
        }),
    );
    Ok(())
}

fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

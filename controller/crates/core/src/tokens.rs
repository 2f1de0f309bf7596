//! The tokens that TCP clients bring. Only their hashes are kept, so the time of a lookup tells nothing either.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config::parse_choice;
use sandboxctl_host::{
    lock, principal,
    principal::{Principal, Role},
    stamp,
    store::{Store, TokenRow},
};
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Reason, Result,
    controller::{CreateTokenRequest, Token},
};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

/// So that scanners for leaked secrets can know one.
const PREFIX: &str = "sbxc_";

pub struct Tokens {
    store: Arc<Store>,
    /// By hash.
    grants: Mutex<HashMap<String, Arc<Grant>>>,
}

pub struct Grant {
    pub principal: Principal,
    row: TokenRow,
    revoked: CancellationToken,
}

impl Grant {
    /// Until it is revoked or expires.
    pub async fn ended(&self) {
        while !self.has_ended() {
            let left = self
                .row
                .token
                .expires_ms
                .map_or(i64::MAX, |end| end - stamp::now_ms());
            // The clock may be set, or the machine may sleep.
            let _ = tokio::time::timeout(
                Duration::from_millis(left.clamp(1, 60_000) as u64),
                self.revoked.cancelled(),
            )
            .await;
        }
    }

    fn has_ended(&self) -> bool {
        self.revoked.is_cancelled() || self.has_expired()
    }

    fn has_expired(&self) -> bool {
        self.row
            .token
            .expires_ms
            .is_some_and(|end| end <= stamp::now_ms())
    }

    fn is_seen_by(&self, principal: &Principal) -> bool {
        let has_team = self
            .principal
            .team
            .as_ref()
            .map_or(principal.team.is_none(), |team| principal.sees_team(team));
        has_team && (principal.role == Role::Operator || self.principal.role == Role::Caller)
    }
}

impl Tokens {
    pub fn open(store: Arc<Store>) -> Result<Self> {
        let tokens = Self {
            store,
            grants: Mutex::default(),
        };
        for row in tokens.store.tokens()? {
            admit(&mut lock(&tokens.grants), row)?;
        }
        Ok(tokens)
    }

    pub fn check(&self, secret: &str) -> Result<Arc<Grant>> {
        lock(&self.grants).get(&hash(secret)).filter(|grant| !grant.has_ended()).cloned().ok_or_else(|| {
            Reason::Unauthorized
                .because("the token is missing, wrong, expired or revoked")
                .hint("send one from `sandboxctl token create`, with --token-file or as `authorization: Bearer TOKEN`")
        })
    }

    /// `sandbox` is the one that the request names. Also returns the secret.
    pub fn create(
        &self,
        principal: &Principal,
        request: CreateTokenRequest,
        sandbox: Option<&Sandbox>,
    ) -> Result<(Token, String)> {
        let role: Role = parse_choice("role", &request.role)?;
        if role != Role::Caller {
            principal.must_be(Role::Operator, "make tokens for others than callers")?;
        }
        let team = match (role, sandbox) {
            (Role::Caller, Some(sandbox)) => Some(sandbox.team().to_owned()),
            (Role::Orchestrator, None) => Some(principal.own_team().to_owned()),
            (Role::Operator, None) => principal.team.clone(),
            _ => {
                return Err(Reason::InvalidInput
                    .because("a caller's token is for one sandbox, and no other token is")
                    .hint("name a sandbox for the role caller, and only for that"));
            }
        };
        let (id, secret, now) = (
            stamp::new_id(6)?,
            format!("{PREFIX}{}", stamp::new_id(32)?),
            stamp::now_ms(),
        );
        let name = Some(request.name)
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| id.clone());
        principal::check_name("token", &name)?;
        let mut grants = lock(&self.grants);
        let parent = grants
            .values()
            .find(|grant| grant.principal.token == principal.token);
        let own_end = request.ttl_ms.map(|ttl| stamp::later(now, ttl));
        let expires_ms = own_end
            .into_iter()
            .chain(parent.and_then(|parent| parent.row.token.expires_ms))
            .min();
        let sandbox = sandbox.map(|sandbox| sandbox.id.clone());
        let token = Token {
            id,
            name,
            role: role.to_string(),
            team,
            sandbox,
            created_ms: now,
            expires_ms,
        };
        let row = TokenRow {
            token: token.clone(),
            hash: hash(&secret),
            parent: principal.token.clone(),
        };
        self.store.add_token(&row)?;
        admit(&mut grants, row).map(|()| (token, secret))
    }

    /// Oldest first.
    pub fn list(&self, principal: &Principal) -> Vec<Token> {
        let grants = lock(&self.grants);
        let seen = grants
            .values()
            .filter(|grant| grant.is_seen_by(principal) && !grant.has_ended());
        let mut tokens = Vec::from_iter(seen.map(|grant| grant.row.token.clone()));
        tokens.sort_by_key(|token| token.created_ms);
        tokens
    }

    pub fn revoke(&self, principal: &Principal, wanted: &str) -> Result<()> {
        let hint = "`sandboxctl token ls` lists them with their IDs";
        let all = Vec::from_iter(
            lock(&self.grants)
                .values()
                .filter(|grant| grant.is_seen_by(principal) && !grant.has_expired())
                .map(|grant| grant.row.token.clone()),
        );
        // Whoever makes tokens can choose their names, and so must not be able to stand in the way of an ID.
        let is_id = all.iter().any(|token| token.id == wanted);
        match Vec::from_iter(
            all.iter()
                .filter(|token| wanted == if is_id { &token.id } else { &token.name }),
        )[..]
        {
            // What is wrong with it may be that it is the secret.
            [] => Err(Reason::NotFound
                .because("no token has that ID or name")
                .hint(hint)),
            [token] => self
                .remove(|grant| grant.row.token.id == token.id)
                .and_then(|()| self.store.sync()),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("several tokens are named {wanted}"))
                .hint(hint)),
        }
    }

    /// Forgets those that have expired, or whose sandbox is gone.
    pub fn prune(&self, exists: impl Fn(&str) -> bool) -> Result<()> {
        self.remove(|grant| {
            grant.has_ended()
                || grant
                    .principal
                    .sandbox
                    .as_ref()
                    .is_some_and(|id| !exists(id))
        })
    }

    fn remove(&self, picks: impl Fn(&Grant) -> bool) -> Result<()> {
        let mut grants = lock(&self.grants);
        for grant in grants.values().filter(|grant| picks(grant)) {
            grant.revoked.cancel();
            self.store
                .remove_token(&grant.row.token.id)
                .map_err(|failure| {
                    failure.hint("it works again after a restart; revoke it again before that")
                })?;
        }
        grants.retain(|_, grant| !grant.revoked.is_cancelled());
        Ok(())
    }
}

fn admit(grants: &mut HashMap<String, Arc<Grant>>, row: TokenRow) -> Result<()> {
    let Token {
        id,
        role,
        team,
        sandbox,
        ..
    } = row.token.clone();
    let role = parse_choice("role", &role)?;
    let principal = Principal {
        role,
        owns_host: team.is_none(),
        team,
        sandbox,
        token: Some(id),
        ..Principal::default()
    };
    let parent = grants
        .values()
        .find(|grant| grant.principal.token == row.parent);
    let revoked = parent.map_or_else(CancellationToken::new, |parent| {
        parent.revoked.child_token()
    });
    grants.insert(
        row.hash.clone(),
        Arc::new(Grant {
            principal,
            row,
            revoked,
        }),
    );
    Ok(())
}

fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

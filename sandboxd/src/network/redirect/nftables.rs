//! Encodes the few nftables objects that the redirect needs. The numbers are those of `linux/netfilter/nf_tables.h`.

use super::netlink::{self, attribute, nested, text};

const TABLE: &str = "sandboxd";
/// The length of the header that every netfilter message has.
pub(super) const HEADER_LENGTH: usize = 4;

/// Part of a rule: one or more encoded expressions.
pub(super) type Clause = Vec<u8>;

/// A message to a netfilter subsystem about `resource`.
pub(super) fn message(kind: i32, flags: i32, resource: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let [high, low] = resource.to_be_bytes();
    let header: [u8; HEADER_LENGTH] = [libc::NFPROTO_IPV4 as u8, 0, high, low];
    netlink::message(kind as u16, flags, &header, attributes)
}

/// The messages that create the table with `chains`, all or nothing.
pub(super) fn transaction(chains: &[Vec<u8>]) -> [Vec<u8>; 4] {
    const NFTA_TABLE_NAME: u16 = 1;
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    [
        message(libc::NFNL_MSG_BATCH_BEGIN, 0, subsystem, &[]),
        create(libc::NFT_MSG_NEWTABLE, &[text(NFTA_TABLE_NAME, TABLE)]),
        chains.concat(),
        message(libc::NFNL_MSG_BATCH_END, 0, subsystem, &[]),
    ]
}

fn create(object: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = libc::NFNL_SUBSYS_NFTABLES << 8 | object;
    message(kind, libc::NLM_F_CREATE | libc::NLM_F_APPEND, 0, attributes)
}

/// A base chain.
pub(super) struct Chain<'a> {
    pub name: &'a str,
    /// `filter` or `nat`.
    pub kind: &'a str,
    pub hook: i32,
    pub priority: i32,
    /// The verdict for a packet that no rule decides.
    pub policy: i32,
}

impl Chain<'_> {
    pub(super) fn with_rules(&self, rules: &[&[Clause]]) -> Vec<u8> {
        const NFTA_CHAIN_TABLE: u16 = 1;
        const NFTA_CHAIN_NAME: u16 = 3;
        const NFTA_CHAIN_HOOK: u16 = 4;
        const NFTA_CHAIN_POLICY: u16 = 5;
        const NFTA_CHAIN_TYPE: u16 = 7;
        const NFTA_HOOK_HOOKNUM: u16 = 1;
        const NFTA_HOOK_PRIORITY: u16 = 2;
        const NFTA_RULE_TABLE: u16 = 1;
        const NFTA_RULE_CHAIN: u16 = 2;
        const NFTA_RULE_EXPRESSIONS: u16 = 4;

        let hook = [
            number(NFTA_HOOK_HOOKNUM, self.hook),
            number(NFTA_HOOK_PRIORITY, self.priority),
        ];
        let chain = [
            text(NFTA_CHAIN_TABLE, TABLE),
            text(NFTA_CHAIN_NAME, self.name),
            text(NFTA_CHAIN_TYPE, self.kind),
            nested(NFTA_CHAIN_HOOK, &hook),
            number(NFTA_CHAIN_POLICY, self.policy),
        ];
        let mut messages = create(libc::NFT_MSG_NEWCHAIN, &chain);
        for clauses in rules {
            let rule = [
                text(NFTA_RULE_TABLE, TABLE),
                text(NFTA_RULE_CHAIN, self.name),
                nested(NFTA_RULE_EXPRESSIONS, clauses),
            ];
            messages.extend(create(libc::NFT_MSG_NEWRULE, &rule));
        }
        messages
    }
}

pub(super) fn protocol(protocol: i32) -> Clause {
    [load_meta(libc::NFT_META_L4PROTO), equals(&[protocol as u8])].concat()
}

pub(super) fn mark(mark: u32) -> Clause {
    [load_meta(libc::NFT_META_MARK), equals(&mark.to_ne_bytes())].concat()
}

/// Matches a source address that starts with these bytes.
pub(super) fn source(prefix: &[u8]) -> Clause {
    header_has(libc::NFT_PAYLOAD_NETWORK_HEADER, 12, prefix)
}

/// Matches a destination address that starts with these bytes.
pub(super) fn destination(prefix: &[u8]) -> Clause {
    header_has(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, prefix)
}

pub(super) fn source_port(port: u16) -> Clause {
    header_has(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, &port.to_be_bytes())
}

pub(super) fn destination_port(port: u16) -> Clause {
    header_has(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, &port.to_be_bytes())
}

/// Matches the TCP segment that opens a connection: it has SYN, and no ACK.
pub(super) fn opens_connection() -> Clause {
    const NFTA_BITWISE_SREG: u16 = 1;
    const NFTA_BITWISE_DREG: u16 = 2;
    const NFTA_BITWISE_LEN: u16 = 3;
    const NFTA_BITWISE_MASK: u16 = 4;
    const NFTA_BITWISE_XOR: u16 = 5;
    const FLAGS_OFFSET: i32 = 13;
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    let mask = [
        register(NFTA_BITWISE_SREG),
        register(NFTA_BITWISE_DREG),
        number(NFTA_BITWISE_LEN, 1),
        data(NFTA_BITWISE_MASK, &[SYN | ACK]),
        data(NFTA_BITWISE_XOR, &[0]),
    ];
    [
        load_header(libc::NFT_PAYLOAD_TRANSPORT_HEADER, FLAGS_OFFSET, 1),
        expression("bitwise", &mask),
        equals(&[SYN]),
    ]
    .concat()
}

/// Sends a copy of the packet to the socket that is bound to `group`, at once.
pub(super) fn log(group: u16) -> Clause {
    const NFTA_LOG_GROUP: u16 = 1;
    const NFTA_LOG_QTHRESHOLD: u16 = 4;
    let settings = [
        attribute(NFTA_LOG_GROUP, &group.to_be_bytes()),
        attribute(NFTA_LOG_QTHRESHOLD, &1_u16.to_be_bytes()),
    ];
    expression("log", &settings)
}

/// Keeps the packet out of connection tracking.
pub(super) fn notrack() -> Clause {
    expression("notrack", &[])
}

/// Sends the connection to `port` on 127.0.0.1.
pub(super) fn redirect_to(port: u16) -> Clause {
    const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
    let load_port = [
        register(NFTA_IMMEDIATE_DREG),
        data(NFTA_IMMEDIATE_DATA, &port.to_be_bytes()),
    ];
    [
        expression("immediate", &load_port),
        expression("redir", &[register(NFTA_REDIR_REG_PROTO_MIN)]),
    ]
    .concat()
}

const NFTA_IMMEDIATE_DREG: u16 = 1;
const NFTA_IMMEDIATE_DATA: u16 = 2;

pub(super) fn verdict(code: i32) -> Clause {
    const NFTA_DATA_VERDICT: u16 = 2;
    const NFTA_VERDICT_CODE: u16 = 1;
    let verdict = nested(NFTA_DATA_VERDICT, &[number(NFTA_VERDICT_CODE, code)]);
    let load_verdict = [
        number(NFTA_IMMEDIATE_DREG, libc::NFT_REG_VERDICT),
        nested(NFTA_IMMEDIATE_DATA, &[verdict]),
    ];
    expression("immediate", &load_verdict)
}

fn header_has(header: i32, offset: i32, value: &[u8]) -> Clause {
    let load = load_header(header, offset, value.len() as i32);
    [load, equals(value)].concat()
}

fn load_header(header: i32, offset: i32, length: i32) -> Clause {
    const NFTA_PAYLOAD_DREG: u16 = 1;
    const NFTA_PAYLOAD_BASE: u16 = 2;
    const NFTA_PAYLOAD_OFFSET: u16 = 3;
    const NFTA_PAYLOAD_LEN: u16 = 4;
    let field = [
        register(NFTA_PAYLOAD_DREG),
        number(NFTA_PAYLOAD_BASE, header),
        number(NFTA_PAYLOAD_OFFSET, offset),
        number(NFTA_PAYLOAD_LEN, length),
    ];
    expression("payload", &field)
}

fn load_meta(key: i32) -> Clause {
    const NFTA_META_DREG: u16 = 1;
    const NFTA_META_KEY: u16 = 2;
    let field = [register(NFTA_META_DREG), number(NFTA_META_KEY, key)];
    expression("meta", &field)
}

fn equals(value: &[u8]) -> Clause {
    const NFTA_CMP_SREG: u16 = 1;
    const NFTA_CMP_OP: u16 = 2;
    const NFTA_CMP_DATA: u16 = 3;
    let comparison = [
        register(NFTA_CMP_SREG),
        number(NFTA_CMP_OP, libc::NFT_CMP_EQ),
        data(NFTA_CMP_DATA, value),
    ];
    expression("cmp", &comparison)
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Clause {
    const NFTA_LIST_ELEM: u16 = 1;
    const NFTA_EXPR_NAME: u16 = 1;
    const NFTA_EXPR_DATA: u16 = 2;
    let parts = [
        text(NFTA_EXPR_NAME, name),
        nested(NFTA_EXPR_DATA, attributes),
    ];
    nested(NFTA_LIST_ELEM, &parts)
}

/// Every expression here uses the same register.
fn register(kind: u16) -> Vec<u8> {
    number(kind, libc::NFT_REG_1)
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    const NFTA_DATA_VALUE: u16 = 1;
    nested(kind, &[attribute(NFTA_DATA_VALUE, value)])
}

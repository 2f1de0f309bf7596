//! The DNS responder. It resolves nothing: the controller says whether a name may be reached, and looks it up only when a
//! program connects.

use std::{net::Ipv4Addr, sync::Arc};

use sandboxd_proto::{
    daemon::{ListenResponse, Lookup},
    network::HOSTNAME_ADDRESS,
};
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
    rdata::RData,
};
use tokio::sync::Semaphore;

use super::{Network, link::Verdict};
use crate::lock;

/// Further queries are dropped, and their clients send them again.
static QUERY_SLOTS: Semaphore = Semaphore::const_new(256);
/// Nothing is cached, so that a change of the allowed hosts shows at once.
const TTL: u32 = 0;

struct Query {
    id: u16,
    wants_recursion: bool,
    question: Question<'static>,
}

enum Answer {
    Record(RData<'static>),
    NoRecord,
    NoSuchName,
}

impl Query {
    fn parse(datagram: &[u8]) -> Option<Self> {
        let mut packet = Packet::parse(datagram).ok()?;
        if packet.has_flags(PacketFlag::RESPONSE) || packet.opcode() != OPCODE::StandardQuery {
            return None;
        }
        Some(Self {
            id: packet.id(),
            wants_recursion: packet.has_flags(PacketFlag::RECURSION_DESIRED),
            question: packet.questions.pop()?.into_owned(),
        })
    }

    /// The name in lower case, or `None` if it is no host name.
    fn name(&self) -> Option<String> {
        let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        let mut labels = Vec::new();
        for label in self.question.qname.as_bytes() {
            if !label.iter().all(is_allowed) {
                return None;
            }
            labels.push(String::from_utf8_lossy(label).to_ascii_lowercase());
        }
        (!labels.is_empty()).then(|| labels.join("."))
    }

    fn reply(self, answer: Answer) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_AVAILABLE);
        if self.wants_recursion {
            reply.set_flags(PacketFlag::RECURSION_DESIRED);
        }
        match answer {
            Answer::Record(data) => {
                let name = self.question.qname.clone();
                let record = ResourceRecord::new(name, CLASS::IN, TTL, data);
                reply.answers.push(record);
            }
            Answer::NoRecord => {}
            Answer::NoSuchName => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(self.question);
        reply.build_bytes_vec_compressed().ok()
    }
}

impl Network {
    /// Answers a query in the background, and passes the reply to `send`.
    pub(super) fn serve_query(
        self: &Arc<Self>,
        datagram: &[u8],
        send: impl FnOnce(&[u8]) + Send + 'static,
    ) {
        let Ok(slot) = QUERY_SLOTS.try_acquire() else {
            return;
        };
        let Some(query) = Query::parse(datagram) else {
            return;
        };
        let network = self.clone();
        tokio::spawn(async move {
            let _slot = slot;
            let answer = network.answer(&query).await;
            if let Some(reply) = query.reply(answer) {
                send(&reply);
            }
        });
    }

    async fn answer(self: &Arc<Self>, query: &Query) -> Answer {
        let Some(name) = query.name() else {
            return Answer::NoSuchName;
        };
        let wanted = query.question.qtype;
        if wanted == QTYPE::TYPE(TYPE::PTR) {
            return self
                .look_up_in_reverse(&name)
                .map_or(Answer::NoSuchName, Answer::Record);
        }
        match self.look_up(name).await {
            Some(address) if wanted == QTYPE::TYPE(TYPE::A) => {
                Answer::Record(RData::A(address.into()))
            }
            Some(_) => Answer::NoRecord,
            None => Answer::NoSuchName,
        }
    }

    async fn look_up(self: &Arc<Self>, name: String) -> Option<Ipv4Addr> {
        if name == "localhost" || name.ends_with(".localhost") {
            return Some(Ipv4Addr::LOCALHOST);
        }
        // An engine may leave the sandbox's own name out of its `/etc/hosts`.
        if nix::unistd::gethostname().is_ok_and(|own| own == *name) {
            return Some(HOSTNAME_ADDRESS);
        }
        let announcement = |taken_port| ListenResponse {
            lookup: Some(Lookup {
                name: name.clone(),
                taken_port,
            }),
            redirected: self.is_redirected(),
            ..Default::default()
        };
        let Verdict::Resolved(ports) = self.link.ask(announcement(None)).await else {
            return None;
        };
        let address = lock(&self.names).address_of(self.first_address(), &name);
        if !self.is_redirected()
            && let Err(taken_port) = self.listen_at(address, &ports)
        {
            // The program would reach the sandbox's own server instead.
            self.link.ask(announcement(Some(taken_port.into()))).await;
            return None;
        }
        Some(address)
    }

    fn look_up_in_reverse(&self, name: &str) -> Option<RData<'static>> {
        let reversed: Ipv4Addr = name.strip_suffix(".in-addr.arpa")?.parse().ok()?;
        let host = self.name_of(reversed.to_bits().swap_bytes().into())?;
        Some(RData::PTR(Name::new_unchecked(&host).into_owned().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x02Db\x07example\x03com\0\0\x01\0\x01";
    const WITH_EDNS: &[u8] =
        b"\0\x01\x01\x20\0\x01\0\0\0\0\0\x01\x02db\0\0\x1c\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0";

    #[test]
    fn a_reply_repeats_the_question_in_its_own_case() {
        let query = Query::parse(QUERY).unwrap();
        assert_eq!(query.name().unwrap(), "db.example.com");
        let address = RData::A(Ipv4Addr::new(198, 18, 1, 1).into());
        let expected = [
            b"\x12\x34\x85\x80\0\x01\0\x01\0\0\0\0",
            &QUERY[12..],
            b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04\xc6\x12\x01\x01",
        ];
        assert_eq!(
            query.reply(Answer::Record(address)).unwrap(),
            expected.concat()
        );
    }

    #[test]
    fn fuzzed_datagrams_get_a_small_valid_reply_or_none() {
        sandboxd_fuzz::run(&[QUERY, WITH_EDNS], |datagram| {
            let Some(query) = Query::parse(datagram) else {
                return false;
            };
            let id = query.id;
            if let Some(name) = query.name() {
                assert!(name.len() <= 253 && name.bytes().all(|byte| byte.is_ascii_graphic()));
            }
            let address = RData::A(Ipv4Addr::LOCALHOST.into());
            let reply = query.reply(Answer::Record(address)).unwrap();
            assert!(reply.len() <= 512);
            assert_eq!(Packet::parse(&reply).unwrap().id(), id);
            assert!(Query::parse(&reply).is_none());
            true
        });
    }
}

//! The SUBSCRIBEs and UNSUBSCRIBEs that the remote broker has yet to answer.
//!
//! A request with more filters than the remote broker may take at once goes as several packets.

use mqtt_client::SendError;
use mqtt_codec::{
    FilterBuf, Packet, PacketId, Properties, QoS, ReasonCode, SubAck, Subscribe, SubscribeOptions,
    Unsubscribe, Version,
};

use super::{Io, Negotiated};

/// AWS IoT Core disconnects on a request with more filters.
const MAX_FILTERS: usize = 8;

/// At most one of each is unanswered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Probe,
    PlaceMarkers,
    EraseMarkers,
    AddFilters,
    RemoveFilters,
}

pub(super) struct Requests {
    splits_subscribe: bool,
    splits_unsubscribe: bool,
    /// In the order of sending.
    parts: Vec<Part>,
}

struct Part {
    request: Request,
    /// None for an UNSUBSCRIBE.
    options: Option<SubscribeOptions>,
    stage: Stage,
}

#[derive(PartialEq)]
enum Stage {
    /// It waits for a packet id.
    Unsent(Vec<FilterBuf>),
    Sent(PacketId),
    Answered(Vec<ReasonCode>),
}

impl Requests {
    /// A probe is an UNSUBSCRIBE, and Mosquitto would delay a second answer by a round trip. So that
    /// is split only for a broker that may be AWS IoT Core, which has no QoS 2.
    pub(super) fn new(remote: &Negotiated) -> Self {
        let splits_unsubscribe = remote.version < Version::V5 || remote.max_qos < QoS::ExactlyOnce;
        Self { splits_subscribe: !remote.is_compressed, splits_unsubscribe, parts: Vec::new() }
    }

    pub(super) fn subscribe(
        &mut self,
        request: Request,
        filters: &[FilterBuf],
        options: SubscribeOptions,
        io: &mut impl Io,
    ) -> Result<(), SendError> {
        self.add(request, filters, Some(options), io)
    }

    pub(super) fn unsubscribe(
        &mut self,
        request: Request,
        filters: &[FilterBuf],
        io: &mut impl Io,
    ) -> Result<(), SendError> {
        self.add(request, filters, None, io)
    }

    fn add(
        &mut self,
        request: Request,
        filters: &[FilterBuf],
        options: Option<SubscribeOptions>,
        io: &mut impl Io,
    ) -> Result<(), SendError> {
        let is_split =
            if options.is_some() { self.splits_subscribe } else { self.splits_unsubscribe };
        let stages = filters
            .chunks(if is_split { MAX_FILTERS } else { usize::MAX })
            .map(|part| Stage::Unsent(part.into()));
        self.parts.extend(stages.map(|stage| Part { request, options, stage }));
        self.send(io)
    }

    /// Sends the parts that there are packet ids for. A request that cannot be sent is forgotten.
    pub(super) fn send(&mut self, io: &mut impl Io) -> Result<(), SendError> {
        for index in 0..self.parts.len() {
            let Part { request, options, stage: Stage::Unsent(filters) } = &self.parts[index]
            else {
                continue;
            };
            let is_free =
                |id: &PacketId| self.parts.iter().all(|part| part.stage != Stage::Sent(*id));
            let Some(packet_id) = io.spare_ids().into_iter().find(is_free) else { break };
            let (request, properties) = (*request, Properties::EMPTY);
            let filters = filters.iter().map(FilterBuf::as_filter);
            let sent = io.send(&match *options {
                Some(options) => {
                    let filters = filters.map(|filter| (filter, options)).collect();
                    Packet::Subscribe(Subscribe { packet_id, properties, filters })
                }
                None => Packet::Unsubscribe(Unsubscribe {
                    packet_id,
                    properties,
                    filters: filters.collect(),
                }),
            });
            sent.inspect_err(|_| self.parts.retain(|part| part.request != request))?;
            self.parts[index].stage = Stage::Sent(packet_id);
        }
        Ok(())
    }

    /// Notes an answer. Once a request has all its answers, returns it with their reason codes.
    pub(super) fn take(&mut self, ack: &SubAck<'_>) -> Option<(Request, Vec<ReasonCode>)> {
        let part = self.parts.iter_mut().find(|part| part.stage == Stage::Sent(ack.packet_id))?;
        part.stage = Stage::Answered(ack.reasons.clone());
        let (request, mut all) = (part.request, Vec::new());
        for part in self.parts.iter().filter(|part| part.request == request) {
            let Stage::Answered(reasons) = &part.stage else { return None };
            all.extend(reasons);
        }
        self.parts.retain(|part| part.request != request);
        Some((request, all))
    }

    pub(super) fn awaits(&self, request: Request) -> bool {
        self.parts.iter().any(|part| part.request == request)
    }

    pub(super) fn is_about_markers(&self) -> bool {
        use Request::{EraseMarkers, PlaceMarkers, Probe};
        [Probe, PlaceMarkers, EraseMarkers].into_iter().any(|request| self.awaits(request))
    }
}

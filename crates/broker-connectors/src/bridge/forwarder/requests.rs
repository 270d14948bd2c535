//! The SUBSCRIBEs and UNSUBSCRIBEs that the remote broker has yet to answer.

use mqtt_client::SendError;
use mqtt_codec::{
    FilterBuf, Packet, PacketId, Properties, Subscribe, SubscribeOptions, Unsubscribe,
};

use super::Io;

/// At most four are unanswered at once, since `Probe` is sent alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Probe,
    PlaceMarkers,
    EraseMarkers,
    AddFilters,
    RemoveFilters,
}

#[derive(Default)]
pub(super) struct Requests(Vec<(PacketId, Request)>);

impl Requests {
    pub(super) fn subscribe(
        &mut self,
        request: Request,
        filters: &[FilterBuf],
        options: SubscribeOptions,
        io: &mut impl Io,
    ) -> Result<(), SendError> {
        let (packet_id, properties) = (self.free_id(io), Properties::EMPTY);
        let filters = filters.iter().map(|filter| (filter.as_filter(), options)).collect();
        io.send(&Packet::Subscribe(Subscribe { packet_id, properties, filters }))?;
        self.0.push((packet_id, request));
        Ok(())
    }

    pub(super) fn unsubscribe(
        &mut self,
        request: Request,
        filters: &[FilterBuf],
        io: &mut impl Io,
    ) -> Result<(), SendError> {
        let (packet_id, properties) = (self.free_id(io), Properties::EMPTY);
        let filters = filters.iter().map(FilterBuf::as_filter).collect();
        io.send(&Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters }))?;
        self.0.push((packet_id, request));
        Ok(())
    }

    pub(super) fn take(&mut self, id: PacketId) -> Option<Request> {
        let index = self.0.iter().position(|(pending, _)| *pending == id)?;
        Some(self.0.remove(index).1)
    }

    pub(super) fn is_about_markers(&self) -> bool {
        use Request::{EraseMarkers, PlaceMarkers, Probe};
        self.0.iter().any(|(_, request)| matches!(request, Probe | PlaceMarkers | EraseMarkers))
    }

    fn free_id(&self, io: &mut impl Io) -> PacketId {
        let is_free = |id: &PacketId| self.0.iter().all(|(pending, _)| pending != id);
        io.spare_ids().into_iter().find(is_free).expect("at most three others are unanswered")
    }
}

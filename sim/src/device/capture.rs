//! Graph capture, in CUDA's relaxed mode: only calls that conflict with a capture are forbidden.

use std::collections::{BTreeMap, BTreeSet};

use vramsim_core::device::{CaptureId, CaptureNode, DeviceError, DeviceResult, GraphHandle};
use vramsim_core::{DeviceId, Stream};

use super::SimDevice;
use super::graphs::Graph;
use super::streams::{StreamKey, Work};
use super::world::World;

#[derive(Clone)]
pub(super) struct Capture {
    origin: StreamKey,
    /// Every stream in the capture, with the nodes that its next one would directly follow.
    frontiers: BTreeMap<StreamKey, Vec<CaptureNode>>,
    /// What each node directly follows. A node is greater than all that it follows.
    parents: BTreeMap<CaptureNode, Vec<CaptureNode>>,
    pub graph: Graph,
    spoiled: bool,
}

impl Capture {
    /// Whether each of `nodes` is in the stream's frontier or comes before it.
    fn follows(&self, key: StreamKey, nodes: &[CaptureNode]) -> bool {
        let mut missing: BTreeSet<_> = nodes.iter().collect();
        let mut reached: BTreeSet<_> = self.frontiers.get(&key).into_iter().flatten().collect();
        // Walking from the newest node down visits each once, and stops at the oldest one wanted.
        while let Some(&newest) = missing.last() {
            let Some(node) = reached.pop_last().filter(|&node| node >= newest) else {
                return false;
            };
            missing.remove(node);
            reached.extend(self.parents.get(node).into_iter().flatten());
        }
        true
    }

    fn check_complete(&self) -> DeviceResult<()> {
        if self.spoiled {
            return Err(DeviceError::CaptureInvalidated);
        }
        let leaves: Vec<_> = self.frontiers.values().flatten().copied().collect();
        if self.follows(self.origin, &leaves) { Ok(()) } else { Err(DeviceError::CaptureForbids) }
    }
}

impl SimDevice {
    /// What a node of an open capture directly follows.
    pub fn capture_parents(&self, node: CaptureNode) -> Vec<CaptureNode> {
        let world = self.world();
        let parents = world.captures.values().find_map(|capture| capture.parents.get(&node));
        parents.cloned().unwrap_or_default()
    }
}

impl World {
    pub fn begin_capture(&mut self, stream: Stream) -> DeviceResult<CaptureId> {
        let origin = self.resolve(stream)?;
        if stream == Stream::DEFAULT || self.streams.is_capturing(origin) {
            return Err(DeviceError::CaptureForbids);
        }
        let id = CaptureId(self.new_id());
        let capture = Capture {
            origin,
            frontiers: BTreeMap::from([(origin, Vec::new())]),
            parents: BTreeMap::new(),
            graph: Graph::default(),
            spoiled: false,
        };
        self.captures.insert(id, capture);
        self.streams.set_capture(origin, Some(id));
        Ok(id)
    }

    pub fn end_capture(&mut self, stream: Stream) -> DeviceResult<GraphHandle> {
        // The capture ends even on a device that has faulted.
        let key = self.find_stream(stream)?;
        let id = self.streams.capture_of(key).ok_or(DeviceError::InvalidValue)?;
        if self.captures.get(&id).is_some_and(|capture| capture.origin != key) {
            return Err(self.spoil(id));
        }
        let capture = self.captures.remove(&id).ok_or(DeviceError::InvalidValue)?;
        for &member in capture.frontiers.keys() {
            self.streams.set_capture(member, None);
        }
        if let Err(error) = self.usable(key.device).and_then(|_| capture.check_complete()) {
            self.discard_graph(capture.graph);
            return Err(error);
        }
        let handle = GraphHandle(self.new_id());
        self.graphs.insert(handle, capture.graph);
        Ok(handle)
    }

    pub fn capture_status(&self, stream: Stream) -> DeviceResult<Option<CaptureId>> {
        let is_spoiled = |id| self.captures.get(&id).is_some_and(|capture| capture.spoiled);
        let key = self.resolve(stream)?;
        // The default stream waits for each thread's own, so it cannot be used while one is captured.
        let is_waited_for = |it: &StreamKey| it.device == key.device && it.is_of_a_thread();
        let mut captured = self.captures.values().flat_map(|capture| capture.frontiers.keys());
        if stream == Stream::DEFAULT && captured.any(is_waited_for) {
            return Err(DeviceError::CaptureForbids);
        }
        let id = self.streams.capture_of(key);
        Ok(id.map(|id| if is_spoiled(id) { CaptureId::SPOILED } else { id }))
    }

    pub fn capture_frontier(&mut self, stream: Stream) -> DeviceResult<Vec<CaptureNode>> {
        Ok(self.frontier_of(self.resolve(stream)?)?.to_vec())
    }

    pub fn capture_follows(&mut self, stream: Stream, nodes: &[CaptureNode]) -> DeviceResult<bool> {
        let key = self.resolve(stream)?;
        Ok(self.open_capture(key)?.follows(key, nodes))
    }

    pub fn frontier_of(&mut self, key: StreamKey) -> DeviceResult<&[CaptureNode]> {
        Ok(self.open_capture(key)?.frontiers.entry(key).or_default())
    }

    /// The capture that the stream is in, if it can still grow.
    pub fn open_capture(&mut self, key: StreamKey) -> DeviceResult<&mut Capture> {
        let capture = self.streams.capture_of(key).and_then(|id| self.captures.get_mut(&id));
        let capture = capture.ok_or(DeviceError::InvalidValue)?;
        if capture.spoiled { Err(DeviceError::CaptureInvalidated) } else { Ok(capture) }
    }

    /// Adds a node after the stream's frontier. Some nodes leave nothing to do at a launch.
    pub fn capture_node(&mut self, key: StreamKey, work: Option<Work>) -> DeviceResult<()> {
        let node = CaptureNode(self.new_id());
        let capture = self.open_capture(key)?;
        let parents = capture.frontiers.insert(key, vec![node]).unwrap_or_default();
        capture.parents.insert(node, parents);
        capture.graph.work.extend(work);
        Ok(())
    }

    /// Makes a stream wait for captured nodes, which brings it into their capture.
    pub fn wait_in_capture(
        &mut self,
        key: StreamKey,
        id: CaptureId,
        nodes: &[CaptureNode],
    ) -> DeviceResult<()> {
        if let Some(own) = self.streams.capture_of(key).filter(|&own| own != id) {
            self.spoil(id);
            return Err(self.spoil(own));
        }
        let capture = self.captures.get_mut(&id).ok_or(DeviceError::InvalidValue)?;
        if capture.spoiled {
            return Err(DeviceError::CaptureInvalidated);
        }
        let frontier = capture.frontiers.entry(key).or_default();
        frontier.extend(nodes);
        frontier.sort_unstable();
        frontier.dedup();
        self.streams.set_capture(key, Some(id));
        Ok(())
    }

    pub fn forbid_in_capture(&mut self, key: StreamKey) -> DeviceResult<()> {
        self.streams.capture_of(key).map_or(Ok(()), |id| Err(self.spoil(id)))
    }

    /// Spoils every capture that has a stream on the device.
    pub fn forbid_captures_on(&mut self, device: DeviceId) -> DeviceResult<()> {
        let mut result = Ok(());
        for capture in self.captures.values_mut() {
            if capture.frontiers.keys().any(|key| key.device == device) {
                capture.spoiled = true;
                result = Err(DeviceError::CaptureForbids);
            }
        }
        result
    }

    /// Spoils a capture, and gives the error for the call that did it.
    pub fn spoil(&mut self, id: CaptureId) -> DeviceError {
        // An event can outlive the capture that it was recorded in.
        let Some(capture) = self.captures.get_mut(&id) else { return DeviceError::InvalidValue };
        capture.spoiled = true;
        DeviceError::CaptureForbids
    }
}

//! Streams, kernels and graphs for tests.

use std::sync::Arc;

use vramsim_core::Stream;
use vramsim_core::device::{
    Access, CaptureId, CurrentDevice, DeviceApi, DeviceError, DeviceResult, GraphHandle, Workbench,
};

use crate::CudaDevice;
use crate::call::{call, refuse_after_fork, relaxed};
use crate::handles::{Object, lock};
use crate::holds::Key;
use crate::kernels::Kernels;
use crate::streams::in_context_of;
use crate::sys::{self, CUstream, CUstreamCaptureMode};

impl CudaDevice {
    pub(crate) fn hold_key(&self, stream: Stream) -> DeviceResult<Key> {
        let stream = self.resolve_stream(stream);
        match (stream, self.current_device()?) {
            (Stream::DEFAULT, CurrentDevice::Device(device)) => Ok(device.0.into()),
            (Stream::DEFAULT, _) => Err(DeviceError::NoCurrentDevice),
            _ => Ok(stream.0),
        }
    }

    /// Runs `calls` in the stream's context with the test kernels, which are loaded on first use.
    fn with_kernel<T>(
        &self,
        stream: Stream,
        calls: impl FnOnce(CUstream, &Kernels) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        let stream = self.stream(stream)?;
        in_context_of(&stream, |context| calls(stream.raw(), &*self.kernels(context)?))
    }

    fn kernels(&self, context: usize) -> DeviceResult<Arc<Kernels>> {
        let mut loaded = lock(&self.kernels);
        if let Some(kernels) = loaded.get(&context) {
            return Ok(Arc::clone(kernels));
        }
        // Making the flag can wait for the device, but no stream is held before the flag exists.
        let flag = self.holds.mismatch_flag()?;
        let kernels = self.holds.while_waiting(|| relaxed(|| Kernels::load(flag)))?;
        Ok(Arc::clone(loaded.entry(context).or_insert(kernels.into())))
    }
}

impl Workbench for CudaDevice {
    fn note_fork(&self) {}

    fn create_stream(&self) -> DeviceResult<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes a new stream.
        let create = || unsafe {
            Object::create(|stream| sys::cuStreamCreate(stream, flags), sys::cuStreamDestroy_v2)
        };
        self.holds.while_waiting(|| create().map(|stream| self.add_stream(stream)))
    }

    fn destroy_stream(&self, stream: Stream) -> DeviceResult<()> {
        self.holds.while_waiting(|| self.forget_stream(stream))
    }

    fn launch(&self, stream: Stream, accesses: &[Access]) -> DeviceResult<()> {
        if !self.runs_test_kernels {
            return Err(DeviceError::Unsupported);
        }
        self.with_kernel(stream, |stream, kernels| {
            let mut accesses = accesses.iter().filter(|access| access.size_bytes > 0);
            // SAFETY: the stream is alive, and whoever allowed launches vouches for the ranges.
            let launch = |access| unsafe { kernels.launch(stream, access) };
            accesses.try_for_each(|&access| self.holds.while_waiting(|| launch(access)))
        })
    }

    fn take_mismatch(&self) -> DeviceResult<bool> {
        refuse_after_fork().map(|()| self.holds.take_mismatch())
    }

    fn hold_stream(&self, stream: Stream) -> DeviceResult<()> {
        let key = self.hold_key(stream)?;
        // The kernel is loaded now, since loading it later would wait for this hold.
        // SAFETY: the stream is alive for the length of the closure.
        self.with_kernel(stream, |stream, _| unsafe { self.holds.hold(key, stream) })
    }

    fn release_stream(&self, stream: Stream) -> DeviceResult<()> {
        self.stream(stream)?;
        self.hold_key(stream).map(|key| self.holds.release(key))
    }

    fn begin_capture(&self, stream: Stream) -> DeviceResult<CaptureId> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.with_kernel(stream, |stream, _| {
            // SAFETY: the stream is alive for the length of the closure.
            call(|| unsafe { sys::cuStreamBeginCapture_v2(stream, mode) })
        })?;
        self.capture_status(stream)?.ok_or(DeviceError::CaptureInvalidated)
    }

    fn end_capture(&self, stream: Stream) -> DeviceResult<GraphHandle> {
        // A spoiled capture refuses even to name its context, so it is ended before anything else.
        let origin = self.stream(stream)?;
        // SAFETY: the stream is alive, and the call writes a new graph.
        let graph = unsafe {
            Object::create(
                |graph| sys::cuStreamEndCapture(origin.raw(), graph),
                sys::cuGraphDestroy,
            )
        }?;
        // SAFETY: the graph is alive, and the call writes a new executable one.
        let instantiate = |_, _: &Kernels| unsafe {
            let create = |ready| sys::cuGraphInstantiateWithFlags(ready, graph.raw(), 0);
            Object::create(create, sys::cuGraphExecDestroy)
        };
        let graph = self.holds.while_waiting(|| self.with_kernel(stream, instantiate))?;
        Ok(GraphHandle(self.graphs.insert(graph)))
    }

    fn launch_graph(&self, graph: GraphHandle, stream: Stream) -> DeviceResult<()> {
        let (graph, stream) = (self.graphs.get(graph.0)?, self.stream(stream)?);
        // SAFETY: both objects are alive.
        self.holds
            .while_waiting(|| call(|| unsafe { sys::cuGraphLaunch(graph.raw(), stream.raw()) }))
    }

    fn destroy_graph(&self, graph: GraphHandle) -> DeviceResult<()> {
        self.holds.while_waiting(|| self.graphs.remove(graph.0))
    }
}

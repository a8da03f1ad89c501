//! Pickles PyTorch's snapshot piece by piece.
//!
//! Python's own pickler remembers every object and holds the GIL to the end. This one remembers
//! only strings, frames and stacks, and other threads run whenever a piece goes to the file.

use std::io::{self, BufWriter, Write};

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;
use vramsim_traces::PickleWriter;

/// A few milliseconds of work. After each piece a busy thread may keep the GIL for as long again.
const PIECE_BYTES: usize = 1 << 20;
/// A program can give every event a string of its own, as its metadata.
const MOST_REMEMBERED_STRINGS: usize = 1 << 16;

type Object<'py> = Bound<'py, PyAny>;
type Writer<'py> = PickleWriter<BufWriter<File<'py>>>;

/// Writes the snapshot to a binary file. Each event is replaced by `None` once it is written.
#[pyfunction]
pub fn dump_snapshot(snapshot: &Object<'_>, file: Object<'_>) -> PyResult<()> {
    let mut pickler = Pickler {
        writer: PickleWriter::begin(BufWriter::with_capacity(PIECE_BYTES, File(file)))?,
        strings: FxHashMap::default(),
        frames: FxHashMap::default(),
        stacks: FxHashMap::default(),
    };
    pickler.value(snapshot)?;
    Ok(pickler.writer.end()?)
}

struct File<'py>(Object<'py>);

impl Write for File<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let python = self.0.py();
        // As `Other`, since an error of the kind `Interrupted` would be tried again.
        let written = python.check_signals().and_then(|()| {
            self.0.call_method1(pyo3::intern!(python, "write"), (PyBytes::new(python, bytes),))
        });
        written.map(|_| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The maps give each value's index in the pickle's memo.
struct Pickler<'py> {
    writer: Writer<'py>,
    strings: FxHashMap<Box<str>, u32>,
    /// By address, since PyTorch shares equal frames. Holding a frame keeps its address its own.
    frames: FxHashMap<usize, (u32, Object<'py>)>,
    /// By their frames' indices, since PyTorch does not share equal stacks.
    stacks: FxHashMap<Box<[u32]>, u32>,
}

impl<'py> Pickler<'py> {
    fn value(&mut self, value: &Object<'py>) -> PyResult<()> {
        if let Ok(flag) = value.cast::<PyBool>() {
            self.writer.flag(flag.is_true())?;
        } else if value.is_instance_of::<PyInt>() {
            let small = value.extract::<i64>().map(i128::from);
            self.writer.integer(small.or_else(|_| value.extract())?)?;
        } else if let Ok(text) = value.cast::<PyString>() {
            self.string(&text.to_string_lossy())?;
        } else if let Ok(dict) = value.cast::<PyDict>() {
            self.dict(dict)?;
        } else if let Ok(list) = value.cast::<PyList>() {
            self.list(list, |pickler, _, item| pickler.value(&item))?;
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            self.writer.mark()?;
            tuple.iter().try_for_each(|item| self.value(&item))?;
            self.writer.make_tuple()?;
        } else if let Ok(number) = value.cast::<PyFloat>() {
            self.writer.float(number.value())?;
        } else if value.is_none() {
            self.writer.none()?;
        } else {
            // A reader would have to import its class.
            self.string(&value.str()?.to_string_lossy())?;
        }
        Ok(())
    }

    fn string(&mut self, text: &str) -> io::Result<()> {
        if let Some(&index) = self.strings.get(text) {
            return self.writer.recall(index);
        }
        self.writer.string(text)?;
        if self.strings.len() < MOST_REMEMBERED_STRINGS {
            self.strings.insert(text.into(), self.writer.memoize()?);
        }
        Ok(())
    }

    fn dict(&mut self, dict: &Bound<'py, PyDict>) -> PyResult<()> {
        self.writer.begin_dict()?;
        for (key, value) in dict {
            self.value(&key)?;
            let is = |name: &str| key.cast::<PyString>().is_ok_and(|key| key == name);
            match value.cast::<PyList>() {
                Ok(frames) if is("frames") => self.stack(frames)?,
                Ok(histories) if is("device_traces") => {
                    self.list(histories, |pickler, _, events| pickler.history(events.cast()?))?;
                }
                _ => self.value(&value)?,
            }
        }
        Ok(self.writer.end_dict()?)
    }

    fn list(
        &mut self,
        list: &Bound<'py, PyList>,
        mut write: impl FnMut(&mut Self, usize, Object<'py>) -> PyResult<()>,
    ) -> PyResult<()> {
        self.writer.empty_list()?;
        for first in (0..list.len()).step_by(Writer::BATCH_ITEMS) {
            self.writer.mark()?;
            for index in first..list.len().min(first + Writer::BATCH_ITEMS) {
                write(self, index, list.get_item(index)?)?;
            }
            self.writer.append_to_list()?;
        }
        Ok(())
    }

    fn history(&mut self, events: &Bound<'py, PyList>) -> PyResult<()> {
        self.list(events, |pickler, index, event| {
            // Freeing a million events at the end would hold the GIL for a second.
            events.set_item(index, events.py().None())?;
            pickler.value(&event)
        })
    }

    /// The indices of a stack's frames, if all have been written.
    fn frame_indices(&self, frames: &Bound<'py, PyList>) -> Option<Box<[u32]>> {
        frames.iter().map(|frame| Some(self.frames.get(&frame.as_ptr().addr())?.0)).collect()
    }

    fn stack(&mut self, frames: &Bound<'py, PyList>) -> PyResult<()> {
        if let Some(&index) = self.frame_indices(frames).and_then(|key| self.stacks.get(&key)) {
            return Ok(self.writer.recall(index)?);
        }
        self.list(frames, |pickler, _, frame| pickler.frame(frame))?;
        let index = self.writer.memoize()?;
        self.stacks.extend(self.frame_indices(frames).map(|key| (key, index)));
        Ok(())
    }

    fn frame(&mut self, frame: Object<'py>) -> PyResult<()> {
        let address = frame.as_ptr().addr();
        if let Some(&(index, _)) = self.frames.get(&address) {
            return Ok(self.writer.recall(index)?);
        }
        self.value(&frame)?;
        self.frames.insert(address, (self.writer.memoize()?, frame));
        Ok(())
    }
}

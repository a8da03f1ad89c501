//! What is known about each library's messages and tracebacks. The knowledge is in the tables
//! beside this file, whose heads say how to add a row.

mod template;
mod wording;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
pub use template::Value;
pub(super) use wording::Wording;

use super::{Cause, Figures, Form};

/// The name by which a row refers to the errors of PyTorch's allocator.
const PYTORCH: &str = "pytorch";

pub(super) type Values = BTreeMap<&'static str, Value>;

#[expect(clippy::expect_used, reason = "the tables are constants, and the tests use each row")]
pub(super) static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let text = concat!(
        include_str!("messages.toml"),
        include_str!("contexts.toml"),
        include_str!("remedies.toml")
    );
    toml::from_str(text).expect("valid tables")
});

#[derive(Deserialize)]
pub(super) struct Table {
    /// Each reports a failure of its own.
    pub message: Vec<Row>,
    /// Each says more about a failure, from its traceback or the rest of its text.
    context: Vec<Row>,
    /// Each takes the place of the advice to turn on expandable segments.
    fragmentation: Vec<Row>,
    /// Each gives a number for all of its library's failures, from anywhere in the log.
    pub setting: Vec<Row>,
    /// The advice that several rows give, by name.
    remedy: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Row {
    pub id: String,
    pub library: Option<String>,
    pub resource: Option<Resource>,
    cause: Option<Cause>,
    pub is_warning: bool,
    pub is_vague: bool,
    of: Vec<String>,
    only_if: Option<Cause>,
    when: Option<String>,
    unless: Vec<Wording>,
    within: Option<String>,
    replaces: bool,
    is_engine: bool,
    verdict: String,
    advice: Vec<String>,
    pub(super) details: Vec<Wording>,
    pub(super) signs: Vec<Sign>,
}

/// The tests read its other fields.
#[derive(Debug, Deserialize)]
pub(super) struct Sign {
    pub wording: Wording,
    frames: Option<usize>,
    #[serde(default)]
    unless: Vec<Wording>,
}

/// A failure's squeezed prefix, traceback and message.
pub(super) struct Traceback {
    pub text: String,
    /// Where each frame begins, innermost first.
    pub frames: Vec<usize>,
}

/// What ran out.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Resource {
    /// The memory of a GPU or another accelerator.
    #[default]
    Gpu,
    /// The part of that which a serving engine keeps for keys and values.
    KvCache,
    /// The host's RAM, or a limit on it.
    MainMemory,
    /// Host memory that is locked for the GPU to copy from.
    PinnedMemory,
    /// `/dev/shm`.
    SharedMemory,
    /// Windows' limit on committed memory.
    PageFile,
    /// The shared memory or registers that one block of a kernel can have.
    OnChip,
    /// The process's virtual addresses.
    AddressSpace,
    /// The message does not say.
    Unknown,
}

/// What the tables know about a failure.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Known {
    /// The library or engine that reported it or ran it, if that is not PyTorch alone.
    pub library: Option<&'static str>,
    /// What ran out.
    pub resource: Resource,
    /// The kind of message, and then the kinds of context, that were recognised.
    pub kinds: Vec<&'static str>,
    /// The numbers that those gave, by name.
    pub values: BTreeMap<&'static str, Value>,
    #[serde(skip)]
    message: Option<&'static Row>,
    #[serde(skip)]
    context: Option<&'static Row>,
    #[serde(skip)]
    fragmentation: Option<&'static Row>,
}

impl Row {
    fn is_shown_by(&self, traceback: &Traceback) -> bool {
        self.signs.iter().any(|sign| {
            let outermost = sign.frames.and_then(|count| traceback.frames.get(count - 1));
            let text = &traceback.text[outermost.copied().unwrap_or(0)..];
            sign.wording.is_in(text) && !self.is_ruled_out(sign, text)
        })
    }

    /// Whether the text around a sign shows that it means something else.
    pub(super) fn is_ruled_out(&self, sign: &Sign, text: &str) -> bool {
        self.unless.iter().chain(&sign.unless).any(|wording| wording.is_in(text))
    }

    pub(super) fn allows(&self, value: &dyn Fn(&str) -> Option<Value>) -> bool {
        self.when.as_ref().is_none_or(|condition| template::holds(condition, value))
    }

    /// Whether this context can belong to a failure with that message, or with PyTorch's.
    fn can_follow(&self, message: Option<&Row>) -> bool {
        match message {
            _ if !self.of.is_empty() => {
                self.of.iter().any(|id| id == message.map_or(PYTORCH, |row| &row.id))
            }
            Some(row) => row.is_vague && !row.is_warning && row.resource.is_none(),
            None => true,
        }
    }
}

impl Known {
    pub(super) fn of_message(row: &'static Row, values: Values) -> Self {
        let mut known = Self { message: Some(row), values, ..Self::default() };
        known.add(row);
        known
    }

    fn add(&mut self, row: &'static Row) {
        self.kinds.push(&row.id);
        self.library = row.library.as_deref().or(self.library);
        self.resource = row.resource.unwrap_or(self.resource);
    }

    pub(super) fn read_context(&mut self, traceback: &Traceback, figures: &Figures) {
        let cause = figures.judge().0;
        let is_within = |id: &String| {
            TABLE.context.iter().any(|outer| outer.id == *id && outer.is_shown_by(traceback))
        };
        let applies = |row: &&Row| {
            row.can_follow(self.message)
                && row.only_if.is_none_or(|wanted| wanted == cause)
                && row.allows(&|name| self.value(name, figures))
                && row.is_shown_by(traceback)
                && row.within.as_ref().is_none_or(is_within)
        };
        let context = TABLE.context.iter().find(applies);
        let fragmentation = TABLE.fragmentation.iter().find(applies);
        (self.context, self.fragmentation) =
            (context, fragmentation.filter(|_| self.message.is_none()));
        self.context.into_iter().chain(self.fragmentation).for_each(|row| self.add(row));
    }

    /// The message's row and then the context's, or the context's alone if it replaces the other.
    pub(super) fn rows(&self) -> impl DoubleEndedIterator<Item = &'static Row> + use<> {
        let message = self.message.filter(|_| self.context.is_none_or(|row| !row.replaces));
        message.into_iter().chain(self.context)
    }

    /// What reported it, if its message is one of the table's.
    pub(super) fn form(&self) -> Option<Form> {
        Some(match self.resource {
            _ if self.message?.is_warning => Form::Warning,
            Resource::MainMemory | Resource::SharedMemory | Resource::PageFile => Form::Host,
            _ => Form::Library,
        })
    }

    /// The cause, where the tables and not PyTorch's numbers tell it.
    pub(super) fn cause(&self) -> Option<Cause> {
        let by_resource = match self.resource {
            Resource::Gpu | Resource::Unknown => Cause::Incomplete,
            Resource::KvCache => Cause::Budget,
            _ => Cause::OtherResource,
        };
        let stated = self.rows().rev().find_map(|row| row.cause);
        stated.or(self.is_whole().then_some(by_resource))
    }

    /// Whether the tables give the whole answer, with nothing from PyTorch's numbers.
    pub(crate) fn is_whole(&self) -> bool {
        self.message.is_some() || self.context.is_some_and(|row| row.replaces)
    }

    pub(crate) fn has_context(&self) -> bool {
        self.context.is_some()
    }

    /// Whether it says more than that something ran out.
    pub(super) fn is_specific(&self) -> bool {
        self.rows().any(|row| !row.is_vague)
    }

    /// Whether a serving engine, which takes most of the GPU on purpose, ran the job, and the
    /// numbers do not show that much of the GPU went elsewhere.
    pub(crate) fn blames_engine(&self, figures: &Figures, cause: Cause) -> bool {
        let is_wasted = cause == Cause::Fragmentation
            && !figures.is_mostly_in_pools()
            && figures.unused > figures.total.map(|total| total / 10);
        self.context.is_some_and(|row| row.is_engine) && cause != Cause::OtherProcess && !is_wasted
    }

    /// The row that decides the advice, so that failures which share it can be listed as one.
    pub(crate) fn kind(&self) -> Option<&'static str> {
        self.rows().next_back().map(|row| row.id.as_str())
    }

    fn value(&self, name: &str, figures: &Figures) -> Option<Value> {
        match name {
            "requested" => figures.requested.map(Value::Size),
            "total" => figures.total.map(Value::Size),
            "free" => figures.free.map(Value::Size),
            "allocated" => figures.allocated.map(Value::Size),
            "filled" => {
                figures.allocated.filter(|_| figures.judge().0 == Cause::Full).map(Value::Size)
            }
            _ => self.values.get(name).copied(),
        }
    }

    fn fill(&self, text: &str, figures: &Figures) -> Option<String> {
        template::fill(text, &|name| self.value(name, figures))
    }

    pub(super) fn sentences(&self, figures: &Figures, cause: Cause) -> Vec<String> {
        let rows = self.rows().filter(|row| !row.is_engine || self.blames_engine(figures, cause));
        rows.filter_map(|row| self.fill(&row.verdict, figures)).collect()
    }

    /// Each remedy with the kind that it is for, best first.
    pub(crate) fn remedies(&self, figures: &Figures) -> Vec<(&'static str, String)> {
        self.rows().rev().flat_map(|row| self.remedies_of(row, figures)).collect()
    }

    /// What to do about fragmentation, if not to turn on expandable segments in the usual way.
    pub(crate) fn fragmentation_remedy(&self, figures: &Figures) -> Option<(&'static str, String)> {
        self.remedies_of(self.fragmentation?, figures).pop()
    }

    fn remedies_of(&self, row: &'static Row, figures: &Figures) -> Vec<(&'static str, String)> {
        let texts = row.advice.iter().map(|text| TABLE.remedy.get(text).unwrap_or(text));
        let filled = texts.filter_map(|text| self.fill(text, figures));
        filled.map(|text| (row.id.as_str(), text)).collect()
    }
}

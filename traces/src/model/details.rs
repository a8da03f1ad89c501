//! The parts of an event that are optional and seldom change.

use vramsim_core::PoolId;

use crate::interner::{Set, Texts};

/// An index into a [`DetailsTable`]. Equal details have equal ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DetailsId(u32);

impl DetailsId {
    /// No pool and no labels.
    pub const NONE: Self = Self(0);
}

/// An event's pool and labels. Each is `None` where the file has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventDetails<'a> {
    /// The pool that owns the memory, which releases after 2.11 record.
    pub pool: Option<PoolId>,
    /// The `torch.compile` region that was running. PyTorch's `N/A` is read as `None`.
    pub compile_context: Option<&'a str>,
    /// The program's own label. An empty one is read as `None`.
    pub user_metadata: Option<&'a str>,
    /// The allocator's own label, such as `mallocWithAddress`, in releases after 2.11.
    pub internal_metadata: Option<&'a str>,
    /// The name of an action that this crate does not know, such as `annotate`.
    pub unknown_action: Option<&'a str>,
}

/// Details with their labels as string ids, in the order of [`EventDetails`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Row {
    pub pool: Option<PoolId>,
    pub labels: [Option<u32>; 4],
}

/// The distinct details of a snapshot's events.
#[derive(Clone, Debug, Default)]
pub struct DetailsTable {
    pub(crate) texts: Texts,
    rows: Set<Row>,
}

impl DetailsTable {
    /// The id of these details, which are added if they are new.
    pub fn intern(&mut self, details: EventDetails<'_>) -> DetailsId {
        let labels = [
            details.compile_context,
            details.user_metadata,
            details.internal_metadata,
            details.unknown_action,
        ];
        let labels = labels.map(|label| label.map(|text| self.texts.intern(text)));
        self.intern_row(Row { pool: details.pool, labels })
    }

    pub(crate) fn intern_row(&mut self, row: Row) -> DetailsId {
        if row == Row::default() {
            DetailsId::NONE
        } else {
            DetailsId(self.rows.insert_full(row).0 as u32 + 1)
        }
    }

    /// The details that `id` names.
    pub fn get(&self, id: DetailsId) -> EventDetails<'_> {
        let Some(row) = self.row(id) else { return EventDetails::default() };
        let [compile_context, user_metadata, internal_metadata, unknown_action] =
            row.labels.map(|label| label.map(|text| self.texts.get(text)));
        let pool = row.pool;
        EventDetails { pool, compile_context, user_metadata, internal_metadata, unknown_action }
    }

    /// The pool alone, which is quicker to get than all the details.
    pub fn pool(&self, id: DetailsId) -> Option<PoolId> {
        self.row(id)?.pool
    }

    fn row(&self, id: DetailsId) -> Option<&Row> {
        self.rows.get_index(id.0.checked_sub(1)? as usize)
    }
}

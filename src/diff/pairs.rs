//! Finds each call site of one recording in the other, where the code may have moved.

use std::collections::BTreeMap;

use super::{SiteChange, Usage};
use crate::sites::{Line, Site};

/// A site without its folders, which differ between machines, and perhaps without its line numbers.
fn identity(site: &Site, keeps_lines: bool) -> Site {
    let portable = |line: &Line| Line {
        filename: line.filename.rsplit(['/', '\\']).next().unwrap_or_default().to_owned(),
        line: if keeps_lines { line.line } else { 0 },
        name: line.name.clone(),
    };
    Site {
        user: site.user.as_ref().map(portable),
        library: site.library.as_ref().map(portable),
        ..*site
    }
}

type Listed = Vec<(Site, Usage)>;

/// A function with as many sites on both sides has them paired in order, since an edit above it
/// moves them all. In any other, sites are paired by their lines.
pub(super) fn pair(sides: [BTreeMap<Site, Usage>; 2]) -> Vec<SiteChange> {
    let mut functions = BTreeMap::<Site, [Listed; 2]>::new();
    for (side, sites) in sides.into_iter().enumerate() {
        for (site, usage) in sites {
            functions.entry(identity(&site, false)).or_default()[side].push((site, usage));
        }
    }
    functions.into_values().flat_map(pair_within).collect()
}

fn pair_within([before, after]: [Listed; 2]) -> Vec<SiteChange> {
    let lines = |listed: &Listed| -> Vec<i128> {
        let line =
            |site: &Site| site.user.as_ref().or(site.library.as_ref()).map_or(0, |it| it.line);
        listed.iter().map(|(site, _)| i128::from(line(site))).collect()
    };
    let shifts: Vec<_> =
        lines(&before).into_iter().zip(lines(&after)).map(|(a, b)| b - a).collect();
    if before.len() == after.len() && shifts.is_sorted() | shifts.iter().rev().is_sorted() {
        let pairs = before.into_iter().zip(after);
        return pairs
            .map(|((_, before), (site, after))| SiteChange::new(site, before, after))
            .collect();
    }
    let mut by_line = BTreeMap::<Site, (Site, [Usage; 2])>::new();
    for (side, listed) in [(1, after), (0, before)] {
        for (site, usage) in listed {
            let entry = by_line.entry(identity(&site, true)).or_insert((site, Default::default()));
            entry.1[side].add(usage);
        }
    }
    by_line
        .into_values()
        .map(|(site, [before, after])| SiteChange::new(site, before, after))
        .collect()
}

//! Incident 2: each device keeps a count of its own for a pool.

use std::collections::HashMap;

use vramsim_core::{DeviceId, PoolId, Result};
use vramsim_sim::Rule;
use vramsim_sim::subject::{Command, Handles, Key, Reply, Subject, tampered};

use crate::{assert_breaks, assert_seeds_find, failure_of};

const INCIDENT: &str = "2-pool-entered-on-another-device";

/// A handle counts on device 0 alone, and entering elsewhere makes a pool under the same id.
#[derive(Clone, Default)]
struct CountsByDevice {
    handles: HashMap<Key, PoolId>,
    scopes: HashMap<Key, (PoolId, DeviceId)>,
    counts: HashMap<(PoolId, DeviceId), u64>,
}

impl CountsByDevice {
    fn call(&mut self, real: &mut Handles, command: &Command) -> Result<Reply> {
        let reply = real.call(command)?;
        match (command, &reply) {
            (&Command::CreatePool { pool, .. }, &Reply::Pool(id)) => {
                self.handles.insert(pool, id);
                self.counts.insert((id, DeviceId(0)), 1);
            }
            (&Command::Enter { scope, pool, device }, Reply::Done) => {
                if let Some(&id) = self.handles.get(&pool) {
                    assert!(self.counts.get(&(id, device)) != Some(&0), "the count is 0");
                    *self.counts.entry((id, device)).or_default() += 1;
                    self.scopes.insert(scope, (id, device));
                }
            }
            (Command::Leave { scope }, _) => {
                if let Some(place) = self.scopes.remove(scope) {
                    self.counts.entry(place).and_modify(|count| *count -= 1);
                }
            }
            _ => {}
        }
        Ok(reply)
    }

    /// The count on the device of the open scope, if there is one.
    fn count_in_scope(&self) -> Option<u64> {
        self.scopes.values().next().map(|place| self.counts[place])
    }
}

#[test]
fn the_second_entry_on_another_device_is_a_panic() {
    let mut pools = CountsByDevice::default();
    let faulty = tampered(move |real, command| pools.call(real, command));
    let failure = failure_of(INCIDENT, &faulty);
    assert_breaks(&failure, Rule::Panic, "enter p device 1");
    assert!(failure.to_string().contains("the count is 0"), "{failure}");
    assert_seeds_find(Rule::Panic, &faulty);
}

#[test]
fn the_silent_first_entry_already_has_the_wrong_count() {
    let mut pools = CountsByDevice::default();
    let faulty = tampered(move |real, command| match (command, pools.count_in_scope()) {
        (Command::PoolCount { .. }, Some(count)) => Ok(Reply::Number(count)),
        _ => pools.call(real, command),
    });
    let failure = failure_of(INCIDENT, &faulty);
    assert_breaks(&failure, Rule::PoolCount, "enter p device 1");
    assert!(failure.to_string().contains("counts 1 and has 2 holders"), "{failure}");
}

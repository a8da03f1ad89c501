//! Programs of operations from a fuzzer's bytes, run under the checker.

use std::collections::HashMap;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use vramsim_sim::run::{Verdict, run};
use vramsim_sim::scenario::{Op, Scenario, Setup};
use vramsim_sim::simulate::shrink;
use vramsim_sim::subject::shipped;

/// More than the operands of any operation take.
const OPERANDS_BYTES: usize = 30;

/// `Op` draws its verb from the first two bytes. These are two that give each verb.
static VERB_CODES: LazyLock<HashMap<&str, [u8; 2]>> = LazyLock::new(|| {
    let codes = (0..=u16::MAX).map(u16::to_be_bytes);
    codes.map(|code| (Op::from_bytes(&code).verb(), code)).collect()
});

/// The kind of program that one target explores.
pub struct Mix {
    /// The verbs that it uses, each with how often.
    pub verbs: &'static [(&'static str, u8)],
    /// Adjusts the machine that the input chose.
    pub adjust: fn(&mut Setup),
}

impl Mix {
    /// The program that the bytes stand for.
    pub fn program(&self, bytes: &[u8]) -> Result<Scenario> {
        let mut bytes = Unstructured::new(bytes);
        let mut setup = bytes.arbitrary()?;
        (self.adjust)(&mut setup);
        let weighted = self.verbs.iter().flat_map(|&(verb, weight)| vec![verb; weight.into()]);
        let verbs: Vec<_> = weighted.collect();
        let mut ops = Vec::new();
        while !bytes.is_empty() {
            let verb = bytes.choose(&verbs)?;
            ops.push(draw_operands(verb, &mut bytes)?);
        }
        Ok(Scenario::new(setup, ops))
    }

    /// Runs that program, and panics with a shrunk scenario if it breaks a rule.
    pub fn check(&self, bytes: &[u8]) {
        let scenario = self.program(bytes).expect("any bytes are a program");
        let backend = &scenario.setup.backends[0];
        // libFuzzer's hook aborts at once, before the runner can catch and shrink a panic.
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| {}));
        let outcome = std::panic::catch_unwind(|| describe_failure(&scenario, backend));
        std::panic::set_hook(hook);
        match outcome {
            Ok(None) => {}
            Ok(Some(failure)) => panic!("{failure}"),
            Err(_) => panic!("the runner panicked on:\n\n{scenario}"),
        }
    }
}

fn describe_failure(scenario: &Scenario, backend: &str) -> Option<String> {
    let report = run(scenario, backend);
    if report.verdict == Verdict::Passed {
        return None;
    }
    let (cause, program) = match shrink(scenario, backend, &report, &shipped) {
        Some(finding) => (finding.violation.to_string(), finding.scenario),
        None => (format!("{:?}", report.verdict), scenario.clone()),
    };
    Some(format!("{cause}\nSave this as FILE, and reproduce with: vramsim scenario FILE\n\n{program}"))
}

/// Draws an operation with this verb, taking only as many bytes as its operands need.
fn draw_operands(verb: &str, bytes: &mut Unstructured<'_>) -> Result<Op> {
    let ahead = bytes.peek_bytes(bytes.len().min(OPERANDS_BYTES)).unwrap_or_default();
    let encoded = [&VERB_CODES[verb], ahead].concat();
    let mut encoded = Unstructured::new(&encoded);
    let op: Op = encoded.arbitrary()?;
    assert_eq!(op.verb(), verb);
    bytes.bytes(ahead.len() - encoded.len())?;
    Ok(op)
}

//! How one request's size follows the batch.

/// Growth this close above proportional is rounding, and not a square.
const ROUNDING: f64 = 1.02;
/// Larger than any device, and small enough that sums of sizes cannot overflow.
const MOST_BYTES: f64 = (1u64 << 44) as f64;

/// A size that was seen at a batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub batch: f64,
    pub size_bytes: f64,
}

impl Point {
    pub fn new(batch: u64, size_bytes: u64) -> Self {
        Self { batch: batch as f64, size_bytes: size_bytes as f64 }
    }
}

/// How well the recorded sizes confirm a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Support {
    /// They fit it, and there are more of them than it has free terms.
    Exact,
    /// It passes through them, but some such model would pass through any sizes.
    Plausible,
    /// No tensor's shape gives such sizes, so they follow the data or a library's choice.
    Erratic,
}

/// Bytes as a polynomial in the batch, constant term first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SizeModel([f64; 3]);

fn is_near(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-9 * a.abs().max(b.abs())
}

impl SizeModel {
    pub fn constant(size_bytes: f64) -> Self {
        Self([size_bytes, 0.0, 0.0])
    }

    pub fn proportional(point: Point) -> Self {
        Self([0.0, point.size_bytes / point.batch, 0.0])
    }

    pub fn grows(self) -> bool {
        self.0[1] != 0.0 || self.0[2] != 0.0
    }

    pub fn is_proportional(self) -> bool {
        self.0[0] == 0.0 && self.0[2] == 0.0
    }

    fn value(self, batch: f64) -> f64 {
        self.0[0] + batch * (self.0[1] + batch * self.0[2])
    }

    pub fn size_bytes(self, batch: u64) -> u64 {
        self.value(batch as f64).round().clamp(1.0, MOST_BYTES) as u64
    }

    /// The model of the same shape that passes through a point.
    pub fn rescaled(self, point: Point) -> Self {
        let factor = point.size_bytes / self.value(point.batch).max(1.0);
        Self(self.0.map(|coefficient| coefficient * factor))
    }

    /// The simplest model for sizes at rising batches. The largest batches count most, since answers
    /// lie beyond them. `None` with fewer than two.
    pub fn through(points: &[Point]) -> Option<(Self, Support)> {
        let &[.., low, high] = points else { return None };
        let (model, support) = Self::through_two(low, high);
        let &[.., lowest, _, _] = points else { return Some((model, support)) };
        if is_near(model.value(lowest.batch), lowest.size_bytes) {
            return Some((model, Support::Exact));
        }
        let slope = |a: Point, b: Point| (b.size_bytes - a.size_bytes) / (b.batch - a.batch);
        let square = (slope(low, high) - slope(lowest, low)) / (high.batch - lowest.batch);
        let linear = slope(low, high) - square * (low.batch + high.batch);
        let constant = high.size_bytes - high.batch * (linear + high.batch * square);
        // Pairs of samples, b(b - 1), have a negative linear term.
        let is_shape = square >= 0.0 && constant > -0.5 && linear + 2.0 * square >= 0.0;
        Some(match support {
            Support::Exact => (model, Support::Plausible),
            _ if is_shape => (Self([constant, linear, square]), Support::Plausible),
            _ => (model, Support::Erratic),
        })
    }

    pub fn through_two(low: Point, high: Point) -> (Self, Support) {
        let (step, growth) = (high.batch / low.batch, high.size_bytes / low.size_bytes);
        let (per_sample, span) = (high.size_bytes / high.batch, high.batch - low.batch);
        if is_near(growth, 1.0) {
            (Self::constant(high.size_bytes), Support::Exact)
        } else if is_near(growth, step) {
            (Self::proportional(high), Support::Exact)
        } else if is_near(growth, step * step) {
            (Self([0.0, 0.0, per_sample / high.batch]), Support::Exact)
        } else if growth < 1.0 {
            (Self::constant(high.size_bytes), Support::Erratic)
        } else if growth < step {
            let slope = (high.size_bytes - low.size_bytes) / span;
            (Self([high.size_bytes - slope * high.batch, slope, 0.0]), Support::Plausible)
        } else if growth < step * ROUNDING {
            (Self::proportional(high), Support::Plausible)
        } else if growth < step * step {
            let square = (per_sample - low.size_bytes / low.batch) / span;
            (Self([0.0, per_sample - square * high.batch, square]), Support::Plausible)
        } else {
            (Self::proportional(high), Support::Erratic)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_100(batches: &[u64], size: fn(u64) -> u64) -> u64 {
        let points: Vec<_> = batches.iter().map(|&batch| Point::new(batch, size(batch))).collect();
        SizeModel::through(&points).unwrap().0.size_bytes(100)
    }

    #[test]
    fn two_batches_settle_any_model_for_two_terms() {
        let models: [fn(u64) -> u64; 5] =
            [|_| 4096, |b| 512 * b, |b| 512 * (b + 7), |b| 12 * b * b, |b| 64 * b * (b + 3)];
        for size in models {
            assert_eq!(at_100(&[3, 8], size), size(100));
        }
    }

    #[test]
    fn three_batches_settle_a_full_quadratic() {
        let models: [fn(u64) -> u64; 3] =
            [|b| 9000 + 40 * b + 8 * b * b, |b| 2 * b * (b - 1), |b| 4 * (b + 1) * (b + 1)];
        for size in models {
            assert_eq!(at_100(&[2, 3, 7], size), size(100));
        }
    }

    #[test]
    fn a_size_that_jumps_or_shrinks_is_not_extrapolated_wildly() {
        assert_eq!(at_100(&[2, 4], |b| if b < 4 { 512 } else { 40_000 }), 1_000_000);
        assert_eq!(at_100(&[2, 4], |b| 8000 / b), 2000);
        assert_eq!(at_100(&[1, 2, 4], |b| b.min(2) * 512), 1024);
    }
}

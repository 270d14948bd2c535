//! The kinds of random choice that a run makes.

use fastrand::Rng;

pub(crate) trait Chance {
    /// True once in `times`, and never for 0.
    fn one_in(&mut self, times: u32) -> bool;

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;

    fn pick_weighted<T: Copy>(&mut self, choices: &[(T, u32)]) -> T;

    fn take_any<T>(&mut self, items: &mut Vec<T>) -> Option<T>;
}

impl Chance for Rng {
    fn one_in(&mut self, times: u32) -> bool {
        times > 0 && self.u32(..times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())]
    }

    fn pick_weighted<T: Copy>(&mut self, choices: &[(T, u32)]) -> T {
        let mut left = self.u32(..choices.iter().map(|(_, weight)| weight).sum::<u32>());
        for &(choice, weight) in choices {
            match left.checked_sub(weight) {
                Some(rest) => left = rest,
                None => return choice,
            }
        }
        unreachable!("the draw is below the sum of the weights")
    }

    fn take_any<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(self.usize(..items.len())))
    }
}

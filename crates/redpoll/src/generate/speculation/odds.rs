//! How likely a guess is to be right, as learnt from those before it.

/// Each source sorts its guesses into this many grades of confidence.
pub(super) const GRADES: usize = 5;

/// How far one outcome moves an estimate.
const LEARNING_RATE: f32 = 0.12;

/// Where a guess came from, and its grade there.
#[derive(Clone, Copy)]
pub(super) enum Source {
    EarlierText(usize),
    Draft(usize),
    Grammar(usize),
}

/// The share of recent guesses that were right, for each source and grade.
pub(super) struct Odds([[f32; GRADES]; 3]);

impl Default for Odds {
    fn default() -> Self {
        Self([[0.15, 0.25, 0.4, 0.6, 0.85], [0.3, 0.5, 0.65, 0.8, 0.95], [0.5, 0.8, 0.85, 0.9, 0.9]])
    }
}

impl Odds {
    fn of(&mut self, source: Source) -> &mut f32 {
        match source {
            Source::EarlierText(grade) => &mut self.0[0][grade],
            Source::Draft(grade) => &mut self.0[1][grade],
            Source::Grammar(grade) => &mut self.0[2][grade],
        }
    }
}

/// One step's guesses, each of which counts only if all before it are right. The last may be too unlikely
/// to check. It is still compared with the chosen token, so the odds are learnt at no cost.
#[derive(Default)]
pub(super) struct Guesses {
    list: Vec<(u32, Source)>,
    /// How many of the list are worth a row each.
    worthwhile: usize,
    /// How many have been found right.
    right: usize,
    first_chance: f32,
    /// That all in the list are right.
    chance: f32,
    most: usize,
    row_cost: f32,
}

impl Guesses {
    pub fn start(&mut self, most: usize, row_cost: f32) {
        let mut list = std::mem::take(&mut self.list);
        list.clear();
        *self = Self { list, chance: 1.0, most, row_cost, ..Self::default() };
    }

    /// Adds a guess, and returns whether there is room for another.
    pub fn push(&mut self, token: u32, source: Source, odds: &mut Odds) -> bool {
        self.chance *= *odds.of(source);
        if self.list.is_empty() {
            self.first_chance = self.chance;
        }
        self.list.push((token, source));
        if self.chance < self.row_cost {
            return false;
        }
        self.worthwhile += 1;
        self.worthwhile < self.most
    }

    pub fn first_chance(&self) -> f32 {
        self.first_chance
    }

    /// What another guess could gain at best, beyond its row's cost.
    pub fn margin(&self) -> f32 {
        self.chance - self.row_cost
    }

    pub fn worth_checking(&self) -> impl Iterator<Item = u32> {
        self.list[..self.worthwhile].iter().map(|&(token, _)| token)
    }

    /// Compares the next guess with the chosen token. For a draft's guess, it returns whether that was right.
    pub fn check(&mut self, chosen: u32, odds: &mut Odds) -> Option<bool> {
        let &(guess, source) = self.list.get(self.right)?;
        let is_right = guess == chosen;
        let estimate = odds.of(source);
        *estimate += LEARNING_RATE * (f32::from(is_right) - *estimate);
        if is_right {
            self.right += 1;
        } else {
            self.list.clear();
        }
        matches!(source, Source::Draft(_)).then_some(is_right)
    }
}

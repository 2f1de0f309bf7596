//! A unit as a multiple of the base units, and the arithmetic on it.

use num_rational::BigRational;
use num_traits::{One, Pow};

use super::super::number::Number;

/// The kinds of quantity that no other is made of. Unlike in the SI, an angle is one, so that it is never taken for a
/// plain number, and so is an equivalent dose, which does not follow from the absorbed one.
#[derive(Clone, Copy)]
pub(super) enum Base {
    Length,
    Mass,
    Time,
    Current,
    Temperature,
    Amount,
    LuminousIntensity,
    Angle,
    Information,
    EquivalentDose,
    Level,
}

const BASES: usize = Base::Level as usize + 1;

/// One thing that a unit's spelling may stand for.
#[derive(Clone)]
pub(super) struct Unit {
    /// A spelling that stands for nothing else, for errors.
    pub name: String,
    /// The size of the unit in base units.
    pub factor: BigRational,
    /// The power of each base.
    pub dimension: [i32; BASES],
    /// For a scale of temperature, how many of its degrees its zero lies above absolute zero. Within a product or a
    /// power a degree is a difference, and this is `None`.
    pub zero: Option<BigRational>,
    /// Whether the unit is one quantity per another, such as miles per gallon.
    pub is_rate: bool,
    /// The number of the unit's words whose reading only a wide search finds.
    pub unlikely_words: usize,
    /// The conventions that its size rests on.
    pub notes: Vec<&'static str>,
}

impl Unit {
    pub(super) fn number(name: String, factor: BigRational) -> Self {
        Self {
            name,
            factor,
            dimension: [0; BASES],
            zero: None,
            is_rate: false,
            unlikely_words: 0,
            notes: Vec::new(),
        }
    }

    pub(super) fn one() -> Self {
        Self::number(String::new(), BigRational::one())
    }

    pub(super) fn base(base: Base) -> Self {
        let mut unit = Self::one();
        unit.dimension[base as usize] = 1;
        unit
    }

    pub(super) fn is_number(&self) -> bool {
        self.dimension == [0; BASES]
    }

    /// Whether one unit is a rate and the other is its reciprocal, as with km/h and min/km.
    pub(super) fn is_reciprocal_of(&self, other: &Self) -> bool {
        self.is_rate
            && other.is_rate
            && !self.is_number()
            && self.dimension == other.dimension.map(|power| -power)
    }

    /// Multiplies by `other` raised to `power`.
    pub(super) fn times(&self, other: &Self, power: i32) -> Self {
        let is_first = self.name.is_empty();
        let name = match (is_first, power) {
            (true, 1) => return other.clone(),
            (true, _) => format!("{}^{power}", other.name),
            (false, 1) => format!("{} {}", self.name, other.name),
            (false, -1) => format!("{}/{}", self.name, other.name),
            (false, ..=0) => format!("{}/{}^{}", self.name, other.name, -power),
            (false, _) => format!("{} {}^{power}", self.name, other.name),
        };
        Self {
            name,
            factor: &self.factor * Pow::pow(&other.factor, power),
            dimension: std::array::from_fn(|base| {
                self.dimension[base] + other.dimension[base] * power
            }),
            zero: None,
            is_rate: self.is_rate || (power < 0 && !self.is_number() && !other.is_number()),
            unlikely_words: self.unlikely_words + other.unlikely_words,
            notes: [&self.notes[..], &other.notes].concat(),
        }
    }
}

/// Reads a number such as `-2.5e3` exactly.
pub(super) fn parse_decimal(text: &str) -> Option<BigRational> {
    match Number::parse(text) {
        Ok(Number::Exact(value)) => Some(value),
        _ => None,
    }
}

#[derive(Debug)]
pub(super) struct UnitError {
    pub message: String,
    pub hint: String,
}

impl UnitError {
    pub(super) fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            hint: hint.into(),
        }
    }
}

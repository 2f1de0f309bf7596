//! The units and the prefixes.
//!
//! A spelling may stand in several entries, and then has several readings. The first name of an entry is the one that
//! errors suggest, so no other unit of its kind may have it.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::Pow;

use super::unit::Base;

pub(super) struct Prefix {
    pub symbol: &'static str,
    pub name: &'static str,
    radix: u32,
    power: i32,
}

impl Prefix {
    pub(super) fn factor(&self) -> BigRational {
        BigRational::from(BigInt::from(self.radix)).pow(self.power)
    }
}

const fn decimal(symbol: &'static str, name: &'static str, power: i32) -> Prefix {
    Prefix {
        symbol,
        name,
        radix: 10,
        power,
    }
}

const fn binary(symbol: &'static str, name: &'static str, power: i32) -> Prefix {
    Prefix {
        symbol,
        name,
        radix: 1024,
        power,
    }
}

pub(super) static PREFIXES: &[Prefix] = &[
    decimal("Q", "quetta", 30),
    decimal("R", "ronna", 27),
    decimal("Y", "yotta", 24),
    decimal("Z", "zetta", 21),
    decimal("E", "exa", 18),
    decimal("P", "peta", 15),
    decimal("T", "tera", 12),
    decimal("G", "giga", 9),
    decimal("M", "mega", 6),
    decimal("k", "kilo", 3),
    decimal("K", "kilo", 3),
    decimal("h", "hecto", 2),
    decimal("da", "deca", 1),
    decimal("d", "deci", -1),
    decimal("c", "centi", -2),
    decimal("m", "milli", -3),
    decimal("u", "micro", -6),
    decimal("n", "nano", -9),
    decimal("p", "pico", -12),
    decimal("f", "femto", -15),
    decimal("a", "atto", -18),
    decimal("z", "zepto", -21),
    decimal("y", "yocto", -24),
    decimal("r", "ronto", -27),
    decimal("q", "quecto", -30),
    binary("Ki", "kibi", 1),
    binary("Mi", "mebi", 2),
    binary("Gi", "gibi", 3),
    binary("Ti", "tebi", 4),
    binary("Pi", "pebi", 5),
    binary("Ei", "exbi", 6),
    binary("Zi", "zebi", 7),
    binary("Yi", "yobi", 8),
];

pub(super) enum Size {
    Base(Base),
    /// An expression in other units.
    Defined(&'static str),
}

pub(super) struct Definition {
    /// Separated by spaces.
    pub symbols: &'static str,
    /// Separated by commas, in lower case. Plurals in `s` and `es` need not be listed.
    names: &'static str,
    pub size: Size,
    /// The prefixes that people use with it, and so may type in the wrong case.
    pub customary_prefixes: &'static str,
    takes_all_decimal_prefixes: bool,
    /// The symbol must have exactly this case, because in another case it names a far more common unit.
    pub is_case_sensitive: bool,
    /// See [`Unit::zero`](super::unit::Unit::zero).
    pub zero: Option<&'static str>,
    pub note: Option<&'static str>,
}

const fn unit(symbols: &'static str, names: &'static str, size: &'static str) -> Definition {
    Definition {
        symbols,
        names,
        size: Size::Defined(size),
        customary_prefixes: "",
        takes_all_decimal_prefixes: false,
        is_case_sensitive: false,
        zero: None,
        note: None,
    }
}

const fn base(symbols: &'static str, names: &'static str, base: Base) -> Definition {
    Definition {
        size: Size::Base(base),
        ..unit(symbols, names, "")
    }
}

impl Definition {
    /// Takes every decimal prefix, of which `customary_prefixes` are in common use.
    const fn metric(self, customary_prefixes: &'static str) -> Self {
        Self {
            customary_prefixes,
            takes_all_decimal_prefixes: true,
            ..self
        }
    }

    /// Takes these prefixes and no others.
    const fn prefixes(self, customary_prefixes: &'static str) -> Self {
        Self {
            customary_prefixes,
            ..self
        }
    }

    const fn case_sensitive(self) -> Self {
        Self {
            is_case_sensitive: true,
            ..self
        }
    }

    const fn zero(self, zero: &'static str) -> Self {
        Self {
            zero: Some(zero),
            ..self
        }
    }

    const fn note(self, note: &'static str) -> Self {
        Self {
            note: Some(note),
            ..self
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split(", ")
    }

    pub(super) fn takes(&self, prefix: &Prefix) -> bool {
        (self.takes_all_decimal_prefixes && prefix.radix == 10)
            || self
                .customary_prefixes
                .split_whitespace()
                .any(|symbol| symbol == prefix.symbol)
    }
}

const DATA: &str = "k K M G T P E Z Y Ki Mi Gi Ti Pi Ei Zi Yi";
const AMERICAN: &str =
    "Gallons, pints, cups, spoons and fluid ounces are American, unless they are called imperial";
const AVERAGE_YEAR: &str =
    "A year is the calendar's average of 365.2425 days, and a month is a twelfth of that";
const MECHANICAL: &str = "This is the mechanical horsepower. The metric one is PS";

pub(super) static UNITS: &[Definition] = &[
    // Length
    base("m", "meter, metre", Base::Length).metric("k d c m u n p"),
    unit("kms", "kilometer", "1000 meter"),
    unit("", "micron", "micrometer"),
    unit("Å", "angstrom, ångström", "1e-10 meter"),
    unit("in \"", "inch", "0.0254 meter"),
    unit("ft '", "foot, feet", "12 inch"),
    unit("yd yds", "yard", "3 foot"),
    unit("mi", "mile, statute mile", "5280 foot"),
    unit("nmi", "nautical mile", "1852 meter"),
    unit("NM", "nautical mile", "1852 meter").case_sensitive(),
    unit("NM", "nanometer", "1e-9 meter").case_sensitive(),
    unit("mil mils", "thou", "0.001 inch"),
    unit("pt", "point", "inch/72"),
    unit("", "pica", "inch/6"),
    unit("", "twip", "point/20"),
    unit("U", "rack unit", "1.75 inch").case_sensitive(),
    unit("", "hand", "4 inch"),
    unit("", "fathom", "6 foot"),
    unit("", "rod", "16.5 foot"),
    unit("ch", "chain", "66 foot"),
    unit("", "furlong", "660 foot"),
    unit("", "league", "3 mile"),
    unit("au", "astronomical unit", "149597870700 meter"),
    unit("ly", "light year, lightyear", "9460730472580800 meter"),
    unit("", "light second", "299792458 meter"),
    unit("", "light minute", "60 light second"),
    unit("pc", "parsec", "1296000 astronomical unit radian/turn").prefixes("k M G"),
    // Area
    unit("ha", "hectare", "10000 meter^2"),
    unit("", "are", "100 meter^2"),
    unit("ac", "acre", "43560 foot^2"),
    unit("sqm", "square meter", "meter^2"),
    unit("sqkm", "square kilometer", "kilometer^2"),
    unit("sqft", "square foot", "foot^2"),
    unit("sqyd", "square yard", "yard^2"),
    unit("sqmi", "square mile", "mile^2"),
    unit("", "barn", "1e-28 meter^2").metric(""),
    // Volume
    unit("L l", "liter, litre", "0.001 meter^3").metric("h d c m u n"),
    unit("cc", "cubic centimeter", "centimeter^3"),
    unit("gal gals", "gallon, us gallon, us gal", "231 inch^3").note(AMERICAN),
    unit("qt", "quart, us quart", "gallon/4"),
    unit("pt", "pint, us pint", "gallon/8"),
    unit("c", "cup, us cup", "gallon/16").case_sensitive(),
    unit("", "gill", "gallon/32"),
    unit(
        "floz oz",
        "fluid ounce, fl oz, fl ounce, fluid oz, us fluid ounce, us fl oz, ounce",
        "gallon/128",
    ),
    unit("tbsp tbs", "tablespoon, us tablespoon", "gallon/256"),
    unit("tsp", "teaspoon, us teaspoon", "gallon/768"),
    unit("", "metric cup", "0.25 liter"),
    unit(
        "",
        "imperial gallon, imperial gal, imp gal, uk gallon, uk gal",
        "4.54609 liter",
    ),
    unit("", "imperial quart, uk quart", "imperial gallon/4"),
    unit("", "imperial pint, imp pt, uk pint", "imperial gallon/8"),
    unit(
        "",
        "imperial fluid ounce, imperial fl oz, imp fl oz, uk fluid ounce, uk fl oz",
        "imperial gallon/160",
    ),
    unit("bbl", "oil barrel, barrel", "9702 inch^3"),
    unit("", "beer barrel, barrel", "31 gallon"),
    unit("bu", "us bushel, bushel", "2150.42 inch^3").note("This is the American bushel"),
    // Mass
    base("g", "gram, gramme", Base::Mass).metric("k m u n p"),
    unit("kgs", "kilogram, kilo", "1000 gram"),
    unit("mcg", "microgram", "1e-6 gram"),
    unit("gm gms gr", "gram", "1000 milligram"),
    unit("t", "tonne, metric ton, metric tonne, ton", "1e6 gram").prefixes("k M G"),
    unit("MT mt", "tonne", "1e6 gram"),
    unit("lb lbs lbm", "pound, pound mass", "453.59237 gram"),
    unit("oz", "ounce", "pound mass/16"),
    unit("dr", "dram", "pound mass/256"),
    unit("gr", "grain", "pound mass/7000"),
    unit("st", "stone", "14 pound mass"),
    unit(
        "cwt",
        "short hundredweight, hundredweight",
        "100 pound mass",
    ),
    unit("cwt", "long hundredweight, hundredweight", "112 pound mass"),
    unit("", "short ton, us ton, ton", "2000 pound mass"),
    unit("", "long ton, imperial ton, uk ton, ton", "2240 pound mass"),
    unit("ozt", "troy ounce, troy oz, oz t", "480 grain"),
    unit("", "troy pound", "5760 grain"),
    unit("dwt", "pennyweight", "24 grain"),
    unit("ct", "carat", "0.2 gram"),
    unit("", "slug", "pound force second^2/foot"),
    unit("Da amu", "dalton", "1.66053906892e-24 gram").prefixes("k M"),
    // Time
    base("s sec secs", "second", Base::Time).metric("m u n p"),
    unit("min mins", "minute", "60 second"),
    unit("h hr hrs", "hour", "60 minute"),
    unit("d", "day", "24 hour"),
    unit("wk wks", "week", "7 day"),
    unit("", "fortnight", "14 day"),
    unit("mo", "month", "year/12"),
    unit("y yr yrs", "year, gregorian year", "365.2425 day").note(AVERAGE_YEAR),
    unit("", "common year", "365 day"),
    unit("", "leap year", "366 day"),
    unit("", "julian year", "365.25 day"),
    unit("", "decade", "10 year"),
    unit("", "century, centuries", "100 year"),
    unit("", "millennium, millennia", "1000 year"),
    // Angle
    base("rad", "radian", Base::Angle).prefixes("m u"),
    unit(
        "rev revs",
        "turn, revolution, rotation, cycle",
        "6.283185307179586476925286766559005768394 radian",
    ),
    unit("° deg degs", "degree", "turn/360"),
    unit("arcmin", "arcminute, arc minute", "degree/60"),
    unit("arcsec", "arcsecond, arc second", "degree/3600").prefixes("m u"),
    unit("gon grad", "gradian", "turn/400"),
    unit("sr", "steradian", "radian^2"),
    // Frequency. Each of these counts events, or turns where the other side has an angle.
    unit("Hz", "hertz", "1/second").metric("k M G T"),
    unit("Hz", "hertz", "turn/second").metric("k M G T"),
    unit("rpm", "rpm", "1/minute"),
    unit("rpm", "rpm", "turn/minute"),
    unit("rps", "rps", "1/second"),
    unit("rps", "rps", "turn/second"),
    unit("bpm", "bpm", "1/minute"),
    unit("fps", "fps", "1/second"),
    // Speed, acceleration and flow
    unit("mph", "mph", "mile/hour"),
    unit("kph kmh kmph", "kph", "kilometer/hour"),
    unit("fps", "foot/second", "foot/second"),
    unit("fpm", "fpm", "foot/minute"),
    unit("kn kt kts", "knot", "nautical mile/hour"),
    unit("c", "speed of light", "299792458 meter/second").case_sensitive(),
    unit(
        "g",
        "standard gravity, gravity, g force",
        "9.80665 meter/second^2",
    ),
    unit("mpg", "mpg, us mpg", "mile/gallon"),
    unit("", "imperial mpg, uk mpg", "mile/imperial gallon"),
    unit("gpm", "gpm", "gallon/minute"),
    unit("lpm", "lpm", "liter/minute"),
    unit("cfm", "cfm", "foot^3/minute"),
    // Force, torque and pressure
    unit("N", "newton", "kilogram meter/second^2").metric("k M m u"),
    unit("dyn", "dyne", "1e-5 newton"),
    unit("gf", "gram force, pond", "gram standard gravity").prefixes("k"),
    unit(
        "lbf lb lbs",
        "pound force, pounds force, pound",
        "pound mass standard gravity",
    ),
    unit("ozf", "ounce force", "pound force/16"),
    unit("", "kip", "1000 pound force"),
    unit("Nm", "newton meter", "meter newton").prefixes("k"),
    unit("Pa", "pascal", "newton/meter^2").metric("h k M G m"),
    unit("bar", "bar", "100000 pascal").prefixes("k d c m u"),
    unit("mb", "millibar", "100 pascal").case_sensitive(),
    unit("atm", "atmosphere", "101325 pascal"),
    unit("Torr", "torr", "atmosphere/760").prefixes("m"),
    unit("psi", "psi", "pound force/inch^2").prefixes("k"),
    unit("ksi", "ksi", "1000 psi"),
    unit(
        "mmHg",
        "mmhg, mm hg, millimeter of mercury, millimeters of mercury",
        "torr",
    ),
    unit("cmHg", "cmhg, cm hg", "10 mmhg"),
    unit(
        "inHg",
        "inhg, in hg, inch of mercury, inches of mercury",
        "25.4 mmhg",
    ),
    unit("", "mm water", "9.80665 pascal"),
    unit("", "cm water", "10 mm water"),
    unit(
        "",
        "in water, inch of water, inches of water",
        "25.4 mm water",
    ),
    unit("P", "poise", "0.1 pascal second")
        .prefixes("c")
        .case_sensitive(),
    unit("St", "stokes", "1e-4 meter^2/second")
        .prefixes("c")
        .case_sensitive(),
    // Energy and power
    unit("J", "joule", "meter newton").metric("k M G T m u"),
    unit("Wh", "watt hour", "3600 joule").metric("k M G T m"),
    unit("cal", "small calorie, gram calorie", "4.184 joule"),
    unit("kcal kcals", "kilocalorie", "4184 joule"),
    unit("Mcal", "megacalorie", "1000 kilocalorie"),
    unit("Gcal", "gigacalorie", "1000 megacalorie"),
    unit(
        "Cal Calorie Calories",
        "food calorie, large calorie",
        "4184 joule",
    )
    .case_sensitive(),
    unit(
        "calorie calories CALORIE CALORIES CAL",
        "food calorie",
        "4184 joule",
    )
    .case_sensitive(),
    unit(
        "calorie calories CALORIE CALORIES CAL",
        "small calorie",
        "4.184 joule",
    )
    .case_sensitive(),
    unit("eV", "electronvolt, electron volt", "1.602176634e-19 joule").metric("k M G T m"),
    unit("", "erg", "1e-7 joule"),
    unit("", "btu, british thermal unit", "1055.05585262 joule"),
    unit("", "mmbtu", "1e6 btu"),
    unit("", "therm", "100000 btu"),
    unit("toe", "tonne of oil equivalent", "41.868e9 joule").prefixes("k M"),
    unit("", "ton of tnt, tons of tnt", "4.184e9 joule").prefixes("k M"),
    unit("W", "watt", "joule/second").metric("k M G T m u"),
    unit(
        "hp bhp",
        "horsepower, mechanical horsepower",
        "550 foot pound force/second",
    )
    .note(MECHANICAL),
    unit("PS", "metric horsepower", "735.49875 watt").case_sensitive(),
    // Temperature
    base("K", "kelvin", Base::Temperature)
        .metric("m u n")
        .zero("0"),
    unit(
        "°K degK",
        "degree kelvin, degrees kelvin, degree k, degrees k, deg k",
        "kelvin",
    )
    .zero("0"),
    unit(
        "°C C degC",
        "celsius, centigrade, degree celsius, degrees celsius, degree c, degrees c, deg c",
        "kelvin",
    )
    .zero("273.15"),
    unit(
        "°F F degF",
        "fahrenheit, degree fahrenheit, degrees fahrenheit, degree f, degrees f, deg f",
        "rankine",
    )
    .zero("459.67"),
    unit(
        "°R R degR",
        "rankine, degree rankine, degrees rankine, deg r",
        "kelvin/1.8",
    )
    .zero("0"),
    unit(
        "",
        "delta c, delta celsius, delta degc, delta k, delta kelvin",
        "kelvin",
    ),
    unit("", "delta f, delta fahrenheit, delta degf", "rankine"),
    // Electricity and magnetism
    base("A", "ampere, amp", Base::Current).metric("k m u n p"),
    unit("C", "coulomb", "ampere second").metric("m u n p"),
    unit("Ah", "ampere hour, amp hour", "3600 coulomb").metric("k m"),
    unit("V", "volt", "watt/ampere").metric("k M m u"),
    unit("Ω ohm ohms Ohm Ohms", "ohm", "volt/ampere").metric("k M G m u"),
    unit("S", "siemens", "ampere/volt").metric("m u"),
    unit("F", "farad", "coulomb/volt").metric("m u n p"),
    unit("H", "henry, henries", "volt second/ampere").metric("m u n"),
    unit("Wb", "weber", "volt second").metric("m u"),
    unit("Mx", "maxwell", "1e-8 weber"),
    unit("T", "tesla", "weber/meter^2").metric("m u n"),
    unit("G", "gauss", "1e-4 tesla")
        .prefixes("k m")
        .case_sensitive(),
    // Light, chemistry and radiation
    base("cd", "candela", Base::LuminousIntensity).metric("m"),
    unit("lm", "lumen", "candela steradian").metric(""),
    unit("lx", "lux", "lumen/meter^2").metric("k"),
    unit("fc", "foot candle, footcandle", "lumen/foot^2"),
    unit("", "nit", "candela/meter^2"),
    base("mol", "mole", Base::Amount).metric("k m u n p"),
    unit("M", "molar", "mole/liter")
        .prefixes("m u n p")
        .case_sensitive(),
    unit("kat", "katal", "mole/second").metric("u n"),
    unit("gsm", "gsm", "gram/meter^2"),
    unit("Bq", "becquerel", "1/second").metric("k M G T m"),
    unit("Ci", "curie", "3.7e10 becquerel").metric("m u n p"),
    unit("Gy", "gray", "joule/kilogram").metric("c m u"),
    unit("rad", "rad", "0.01 gray").prefixes("k m"),
    base("Sv", "sievert", Base::EquivalentDose).metric("m u n"),
    unit("rem", "rem", "0.01 sievert").prefixes("m"),
    // Data
    base("b bit bits", "bit", Base::Information).prefixes(DATA),
    unit("B byte bytes", "byte, octet", "8 bit").prefixes(DATA),
    unit("", "nibble", "4 bit"),
    unit("bps", "bit/second", "bit/second").prefixes(DATA),
    unit("Bps", "byte/second", "byte/second")
        .prefixes(DATA)
        .case_sensitive(),
    // Ratios
    unit("%", "percent", "0.01"),
    unit("‰", "permille", "0.001"),
    unit("bp", "basis point", "1e-4"),
    unit("ppm", "ppm", "1e-6"),
    unit("ppb", "ppb", "1e-9"),
    unit("", "karat", "1/24"),
    unit("", "dozen", "12"),
    base("dB", "decibel", Base::Level),
    unit("", "bel", "10 decibel"),
    unit(
        "Np",
        "neper",
        "8.685889638065036553022578378332101645888 decibel",
    ),
];

//! jaq's JSON value, wrapped so that building and using one is metered.
//!
//! A value knows a bound on its size and depth, counting shared parts once for each use. So no
//! operation on it can take longer, or recurse deeper, than that bound allows. A slice of a string
//! is always a copy, since it would otherwise keep the whole string alive uncounted.

mod conversions;
mod math;
mod size;

use std::cell::RefCell;
use std::rc::Rc;

use jaq_core::box_iter::BoxIter;
use jaq_core::path::Opt;
use jaq_core::val::Range;
use jaq_core::{Error, Exn, ValR, ValT, ValX};
use jaq_json::{Map, Val};

use self::size::Size;
use super::json;
use super::meter::{self, Charge, Handle, Limit, MAX_MEMORY_BYTES};

pub(super) const MAX_DEPTH: u32 = 256;
/// Escaping a string may take six times its size before the result is metered.
pub(super) const MAX_STRING_BYTES: usize = 16 << 20;
/// Arithmetic on long integers takes quadratic time.
pub(super) const MAX_DIGITS: usize = 1000;

/// The estimated heap sizes of the parts of a value.
pub(super) const NODE_BYTES: usize = 16;
pub(super) const BOX_BYTES: usize = 64;
const ENTRY_BYTES: usize = 24;

/// A value up to this size is not charged. The limit on handles bounds all those together.
const FREE_BYTES: usize = 256;
/// A part of a larger value is measured, if that takes no more than [`BRIEF_NODES`].
const INHERITED_BYTES: usize = 4 << 10;
const BRIEF_NODES: usize = 256;

#[derive(Debug, Clone)]
pub(super) struct Value {
    val: Val,
    size: Size,
    /// Shared with the parts that are taken from this value.
    charge: Option<Rc<Charge>>,
    _handle: Handle,
}

impl Value {
    #[inline]
    pub(super) fn new(val: Val) -> Self {
        let size = Size::of(&val);
        Self::sized(val, size)
    }

    /// For a value whose size is at most `bound`.
    fn bounded(val: Val, bound: Size) -> Self {
        let is_loose = bound.bytes > MAX_MEMORY_BYTES / 8 || bound.depth > MAX_DEPTH;
        if is_loose || !is_container(&val) {
            return Self::new(val);
        }
        meter::tick(bound.bytes);
        Self::sized(val, bound)
    }

    #[inline]
    fn sized(val: Val, size: Size) -> Self {
        let charge = (size.bytes > FREE_BYTES).then(|| {
            match &val {
                _ if size.depth > MAX_DEPTH => meter::exceed(Limit::Nesting),
                Val::Num(_) if size.bytes > 2 * MAX_DIGITS => meter::exceed(Limit::Memory),
                Val::TStr(text) if text.len() > MAX_STRING_BYTES => meter::exceed(Limit::Memory),
                _ => {}
            }
            Rc::new(Charge::new(size.bytes))
        });
        Self { val, size, charge, _handle: Handle::new() }
    }

    pub(super) fn text(bytes: &[u8]) -> Self {
        Self::new(Val::utf8_str(bytes.to_vec()))
    }

    pub(super) fn as_val(&self) -> &Val {
        &self.val
    }

    /// Counts a step that reads all of this value.
    pub(super) fn tick(&self) {
        meter::tick(self.size.bytes);
    }

    /// The value, and a function that wraps a part of it under the same charge.
    fn open(self) -> (Val, impl Fn(Val) -> Self + 'static) {
        let Self { val, size: whole, charge, .. } = self;
        let wrap = move |val: Val| {
            meter::tick(0);
            let is_measured = !is_container(&val) || whole.bytes > INHERITED_BYTES;
            let size = is_measured.then(|| Size::within(&val, &mut { BRIEF_NODES })).flatten();
            let size = size.unwrap_or(whole);
            let charge = charge.clone().filter(|_| size.bytes > FREE_BYTES);
            Self { val, size, charge, _handle: Handle::new() }
        };
        (val, wrap)
    }

    /// An update works on a copy of the top level, and a recursive one holds many such copies.
    fn charge_for_copy(&self) -> Charge {
        Charge::new(match &self.val {
            Val::Arr(items) => items.len() * NODE_BYTES,
            Val::Obj(map) => map.len() * (2 * NODE_BYTES + ENTRY_BYTES),
            _ => 0,
        })
    }

    /// Runs one of jaq's updates, which calls `change` on parts of this value.
    fn update<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        key: Size,
        change: impl Fn(Self) -> I,
        update: impl FnOnce(Val, &dyn Fn(Val) -> Changed<'a, I>) -> ValX<'a, Val>,
    ) -> ValX<'a, Self> {
        let (size, (val, wrap)) = (self.size, self.open());
        let growth = Rc::new(RefCell::new(Growth { tally: Tally::new(), thrown: None }));
        let updated = update(val, &|part| Changed(change(wrap(part)), growth.clone()));
        let (added, thrown) = {
            let growth = &mut *growth.borrow_mut();
            (growth.tally.size(), growth.thrown.take())
        };
        drop((growth, wrap));
        match (updated, thrown) {
            (Ok(Val::TStr(text)), _) => Ok(Self::text(&text)),
            (Ok(val), _) => Ok(Self::bounded(val, size.merged(added).with_part(key))),
            (Err(_), Some(thrown)) => Err(thrown),
            (Err(own), None) => Err(lift(own.get_err().expect("an update only fails")).into()),
        }
    }
}

fn is_container(val: &Val) -> bool {
    matches!(val, Val::Arr(_) | Val::Obj(_))
}

/// Turns one of jaq's errors into ours. It may quote a large value, so it is cut short.
fn lift(error: Error<Val>) -> Error<Value> {
    let text = json::abridge(&error, 200);
    Error::str(text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(&text))
}

fn check_key(key: &Value) -> Result<(), Error<Value>> {
    match key.val {
        Val::TStr(_) => Ok(()),
        _ => Err(Error::typ(key.clone(), "an object's key")),
    }
}

/// The size of a container that is being filled.
struct Tally {
    charge: Charge,
    depth: u32,
}

impl Tally {
    fn new() -> Self {
        Self { charge: Charge::new(2 * BOX_BYTES), depth: 1 }
    }

    fn add(&mut self, Value { val, charge, .. }: Value) -> Val {
        drop(charge);
        let size = Size::of(&val);
        self.charge.add(size.bytes + NODE_BYTES);
        self.depth = self.depth.max(size.depth + 1);
        val
    }

    fn size(&self) -> Size {
        Size { bytes: self.charge.bytes(), depth: self.depth }
    }

    fn finish(self, val: Val) -> Value {
        let size = self.size();
        drop(self);
        Value::sized(val, size)
    }
}

/// What an update has added, and the exception that ended it, which jaq's own type cannot carry.
struct Growth<'a> {
    tally: Tally,
    thrown: Option<Exn<'a, Value>>,
}

/// The new values for one part of an updated value.
struct Changed<'a, I>(I, Rc<RefCell<Growth<'a>>>);

impl<'a, I: Iterator<Item = ValX<'a, Value>>> Iterator for Changed<'a, I> {
    type Item = ValX<'a, Val>;

    fn next(&mut self) -> Option<Self::Item> {
        let (next, growth) = (self.0.next()?, &mut *self.1.borrow_mut());
        Some(next.map(|value| growth.tally.add(value)).map_err(|thrown| {
            growth.thrown = Some(thrown);
            Error::new(Val::Null).into()
        }))
    }
}

impl ValT for Value {
    fn from_num(digits: &str) -> ValR<Self> {
        // jq allows leading zeros, and JSON does not.
        let zeros =
            digits.as_bytes().windows(2).take_while(|two| matches!(two, [b'0', b'0'..=b'9']));
        Val::from_num(&digits[zeros.count()..]).map(Self::new).map_err(lift)
    }

    fn from_map<I: IntoIterator<Item = (Self, Self)>>(entries: I) -> ValR<Self> {
        let (mut tally, mut map) = (Tally::new(), Map::default());
        for (key, value) in entries {
            check_key(&key)?;
            map.insert(tally.add(key), tally.add(value));
        }
        Ok(tally.finish(Val::obj(map)))
    }

    fn key_values(self) -> BoxIter<'static, ValR<(Self, Self), Self>> {
        let (val, wrap) = self.open();
        let entry = move |index: usize| match &val {
            Val::Arr(items) => {
                items.get(index).map(|item: &Val| Ok((Self::from(index), wrap(item.clone()))))
            }
            Val::Obj(map) => map
                .get_index(index)
                .map(|(key, value)| Ok((wrap(key.clone()), wrap(value.clone())))),
            _ => (index == 0).then(|| Err(Error::typ(wrap(val.clone()), "an array or object"))),
        };
        Box::new((0..usize::MAX).map_while(entry))
    }

    // jaq's own iterator copies a shared array, and that copy would not be counted.
    fn values(self) -> Box<dyn Iterator<Item = ValR<Self>>> {
        let (val, wrap) = self.open();
        match val {
            Val::Arr(items) => {
                Box::new((0..items.len()).map(move |at| Ok(wrap(items[at].clone()))))
            }
            Val::Obj(map) => Box::new((0..map.len()).map(move |at| Ok(wrap(map[at].clone())))),
            _ => Box::new(std::iter::once(Err(Error::typ(wrap(val), "an array or object")))),
        }
    }

    #[inline]
    fn index(self, index: &Self) -> ValR<Self> {
        match (&self.val, &index.val) {
            (Val::Arr(_), Val::Arr(_)) => super::library::indices(&self, index),
            (Val::Arr(_) | Val::TStr(_), Val::Obj(bounds)) => {
                let bound = |name| bounds.get(&Val::utf8_str(name)).cloned().map(Self::new);
                self.range(bound("start").as_ref()..bound("end").as_ref())
            }
            _ => {
                index.tick();
                let (val, wrap) = self.open();
                val.index(&index.val).map(wrap).map_err(lift)
            }
        }
    }

    fn range(self, range: Range<&Self>) -> ValR<Self> {
        self.tick();
        Ok(match self.val.range(inner_range(range)).map_err(lift)? {
            Val::TStr(text) => Self::text(&text),
            val => Self::new(val),
        })
    }

    fn map_values<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        opt: Opt,
        change: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        let _copy = self.charge_for_copy();
        self.update(Size::default(), change, |val, change| val.map_values(opt, change))
    }

    fn map_index<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        index: &Self,
        opt: Opt,
        change: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        match (&self.val, &index.val) {
            (Val::Obj(_), _) => check_key(index)?,
            // jaq fails here, where jq lets `.a.b = 1` make the objects on its way.
            (Val::Null, Val::TStr(_)) => return Self::from_map([])?.map_index(index, opt, change),
            _ => {}
        }
        let _copy = self.charge_for_copy();
        self.update(index.size, change, |val, change| val.map_index(&index.val, opt, change))
    }

    fn map_range<'a, I: Iterator<Item = ValX<'a, Self>>>(
        self,
        range: Range<&Self>,
        opt: Opt,
        change: impl Fn(Self) -> I,
    ) -> ValX<'a, Self> {
        let (_copy, range) = (self.charge_for_copy(), inner_range(range));
        self.update(Size::default(), change, |val, change| val.map_range(range, opt, change))
    }

    #[inline]
    fn as_bool(&self) -> bool {
        self.val.as_bool()
    }

    fn into_string(self) -> Self {
        if matches!(self.val, Val::TStr(_)) { self } else { self.to_string().into() }
    }
}

fn inner_range(range: Range<&Value>) -> Range<&Val> {
    range.start.map(Value::as_val)..range.end.map(Value::as_val)
}

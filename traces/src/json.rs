//! Feeds JSON to the [`Builder`] as it is parsed.

use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;

use crate::tree::{Builder, Key, Value};
use crate::{FileKind, ReadError, Result, limits};

const FORMAT: &str = "JSON";

pub(crate) fn parse(input: &mut dyn Read, builder: &mut Builder<'_>) -> Result<Value> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::with_capacity(64 << 10, input));
    let mut parser = Parser { builder, depth: 0, spare: Vec::new(), refusal: None };
    let root = parser
        .deserialize(&mut json)
        .map_err(|error| parser.refusal.take().unwrap_or_else(|| translate(error)))?;
    json.end().map_err(|error| match error.classify() {
        Category::Io => translate(error),
        _ => FileKind::OtherJson("more than one value, as a log of JSON lines does".into()).into(),
    })?;
    Ok(root)
}

fn translate(error: serde_json::Error) -> ReadError {
    match error.classify() {
        Category::Io => io::Error::from(error).into(),
        Category::Eof => ReadError::CutOff { format: FORMAT },
        _ => ReadError::Damaged { format: FORMAT, problem: error.to_string() },
    }
}

struct Parser<'a, 'p> {
    builder: &'a mut Builder<'p>,
    depth: usize,
    /// Empty item lists, kept for their capacity.
    spare: Vec<Vec<Value>>,
    /// Our own error, which serde can carry only as text.
    refusal: Option<ReadError>,
}

impl Parser<'_, '_> {
    fn carry<T, E: de::Error>(&mut self, result: Result<T>) -> Result<T, E> {
        result.map_err(|error| {
            self.refusal = Some(error);
            E::custom("refused")
        })
    }

    fn enter<E: de::Error>(&mut self) -> Result<Vec<Value>, E> {
        self.depth += 1;
        self.carry(limits::NESTING.check(self.depth))?;
        Ok(self.spare.pop().unwrap_or_default())
    }

    fn leave<E: de::Error>(
        &mut self,
        items: Vec<Value>,
        sealed: Result<Value>,
    ) -> Result<Value, E> {
        self.depth -= 1;
        self.spare.push(items);
        self.carry(sealed)
    }

    /// Profiler traces run to gigabytes, so they are refused at their first telltale key.
    fn refuse_profiler_key(&self, key: Value) -> Result<()> {
        let is_trace = match self.depth {
            1 => key == Key::TraceEvents.value(),
            2 => key == Key::Ph.value(),
            _ => false,
        };
        if is_trace { Err(FileKind::ProfilerTrace.into()) } else { Ok(()) }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Parser<'_, '_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Parser<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::flag(flag))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Unsigned(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::integer(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Float(number.to_bits()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        let value = self.builder.text(text.as_bytes());
        self.carry(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut items = self.enter()?;
        while let Some(item) = list.next_element_seed(&mut *self)? {
            let added = self.builder.append(&mut items, item);
            self.carry(added)?;
        }
        let sealed = self.builder.seal_list(&mut items);
        self.leave(items, sealed)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut dict: A) -> Result<Value, A::Error> {
        let mut items = self.enter()?;
        while let Some(key) = dict.next_key_seed(&mut *self)? {
            self.carry(self.refuse_profiler_key(key))?;
            let value = dict.next_value_seed(&mut *self)?;
            let added = self.builder.insert(&mut items, &[key, value]);
            self.carry(added)?;
        }
        let sealed = self.builder.seal_dict(&mut items);
        self.leave(items, sealed)
    }
}

//! Bounds how deeply TOML nests, before any tree is built.
//!
//! The `toml` parser limits brackets and dotted keys separately, so a file that combines them can
//! nest thousands of levels deep. Walking or dropping such a tree overflows the stack.

use toml_parser::decoder::Encoding;
use toml_parser::parser::{EventReceiver, parse_document, parse_value};
use toml_parser::{ErrorSink, Source, Span};

const MAX_LEVELS: usize = 80;

#[derive(Debug, thiserror::Error)]
#[error("tables or lists are nested too deeply; the limit is {MAX_LEVELS} levels")]
pub(super) struct TooDeep {
    pub offset: usize,
}

pub(super) fn check_document(text: &str) -> Result<(), TooDeep> {
    let mut depth = Depth::default();
    parse_document(&Source::new(text).lex().into_vec(), &mut depth, &mut ());
    depth.error.map_or(Ok(()), Err)
}

pub(super) fn check_value(text: &str) -> Result<(), TooDeep> {
    let mut depth = Depth::default();
    parse_value(&Source::new(text).lex().into_vec(), &mut depth, &mut ());
    depth.error.map_or(Ok(()), Err)
}

/// Counts a level for each part of a key, and for each list within a list.
#[derive(Default)]
struct Depth {
    /// The level of the table or list that is being read.
    level: usize,
    /// The levels to return to as brackets close.
    outer: Vec<usize>,
    /// The parts of the key that is being read.
    parts: usize,
    error: Option<TooDeep>,
}

impl Depth {
    /// Enters a table or list. Returns false if it is too deep, which makes the parser skip its
    /// contents without recursion.
    fn open(&mut self, span: Span) -> bool {
        self.outer.push(self.level);
        self.level += std::mem::take(&mut self.parts).max(1);
        self.check(span)
    }

    fn close(&mut self) {
        self.level = self.outer.pop().unwrap_or(self.level);
        self.parts = 0;
    }

    fn check(&mut self, span: Span) -> bool {
        if self.level + self.parts > MAX_LEVELS {
            let offset = span.start();
            self.error.get_or_insert(TooDeep { offset });
        }
        self.error.is_none()
    }
}

impl EventReceiver for Depth {
    fn std_table_open(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.level = 0;
    }

    fn array_table_open(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.level = 1;
    }

    fn std_table_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.level += std::mem::take(&mut self.parts);
    }

    fn array_table_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.level += std::mem::take(&mut self.parts);
    }

    fn inline_table_open(&mut self, span: Span, _: &mut dyn ErrorSink) -> bool {
        self.open(span)
    }

    fn array_open(&mut self, span: Span, _: &mut dyn ErrorSink) -> bool {
        self.open(span)
    }

    fn inline_table_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.close();
    }

    fn array_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.close();
    }

    fn simple_key(&mut self, span: Span, _: Option<Encoding>, _: &mut dyn ErrorSink) {
        self.parts += 1;
        self.check(span);
    }

    fn scalar(&mut self, _: Span, _: Option<Encoding>, _: &mut dyn ErrorSink) {
        self.parts = 0;
    }

    /// Resets the count of key parts, so that many invalid lines are not taken for one deep key.
    fn newline(&mut self, _: Span, _: &mut dyn ErrorSink) {
        if self.outer.is_empty() {
            self.parts = 0;
        }
    }
}

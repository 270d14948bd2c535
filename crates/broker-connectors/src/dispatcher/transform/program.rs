//! Compiling a jq program, and saying where it is wrong.

use jaq_core::compile::Undefined;
use jaq_core::load::lex::{StrPart, Tok, Token};
use jaq_core::load::{self, Arena, File, Lexer, Loader};
use jaq_core::{Compiler, Filter};

use super::library;
use super::meter::Metered;

/// The parser recurses, so a program's length must bound its depth.
const MAX_PROGRAM_BYTES: usize = 16 << 10;

/// A function that passes its filters on to itself builds a chain of closures, which no step of it
/// would count. So each such function first binds a value, which does count.
const BINDING: &str = " 0 as $__call | ";

const NO_IMPORTS: &str = "a transform can import nothing";

pub(super) fn compile(program: &str) -> Result<Filter<Metered>, String> {
    if program.len() > MAX_PROGRAM_BYTES {
        return Err("the program is longer than 16 KiB".into());
    }
    let filter = compile_as_written(program)?;
    let mut bodies = Vec::new();
    find_bodies(&Lexer::new(program).lex().unwrap_or_default(), &mut |colon| {
        bodies.push(load::span(program, colon).end);
    });
    if bodies.is_empty() {
        return Ok(filter);
    }
    bodies.sort_unstable();
    let mut metered = program.to_owned();
    bodies.into_iter().rev().for_each(|start| metered.insert_str(start, BINDING));
    compile_as_written(&metered)
}

/// Calls `found` with the colon of each definition that has arguments.
fn find_bodies<'s>(tokens: &[Token<&'s str>], found: &mut dyn FnMut(&'s str)) {
    for (index, Token(_, kind)) in tokens.iter().enumerate() {
        if let [Token("def", _), _, Token(_, Tok::Block(_)), Token(colon @ ":", _), ..] =
            &tokens[index..]
        {
            found(colon);
        }
        match kind {
            Tok::Block(inner) => find_bodies(inner, found),
            Tok::Str(parts) => parts.iter().for_each(|part| {
                if let StrPart::Term(inner) = part {
                    find_bodies(std::slice::from_ref(inner), found);
                }
            }),
            _ => {}
        }
    }
}

fn compile_as_written(program: &str) -> Result<Filter<Metered>, String> {
    let arena = Arena::default();
    #[expect(
        clippy::map_identity,
        reason = "it shortens the definitions' lifetime to the program's"
    )]
    let definitions =
        library::definitions().map(|definition| -> load::parse::Def<&str> { definition });
    let loaded = Loader::new(definitions).load(&arena, File { code: program, path: () });
    let modules = loaded.map_err(|errors| match &errors[0].1 {
        load::Error::Io(faults) => locate(program, faults[0].0, NO_IMPORTS),
        load::Error::Lex(faults) => expected(program, faults[0].1, faults[0].0.as_str()),
        load::Error::Parse(faults) => expected(program, faults[0].1, faults[0].0.as_str()),
    })?;
    let mut data = None;
    let _ = load::import(&modules, |import| {
        data.get_or_insert(locate(program, import.path, NO_IMPORTS));
        Ok(())
    });
    data.map_or(Ok(()), Err)?;
    let compiler = Compiler::<_, Metered>::default();
    let compiled = compiler.with_funs(
        library::functions().map(|(name, arguments, run)| (name as &str, arguments, run)),
    );
    compiled.compile(modules).map_err(|errors| match &errors[0].1[0] {
        (name, Undefined::Filter(arity)) => {
            locate(program, name, &format!("there is no filter {name}/{arity}"))
        }
        (name, kind) => locate(program, name, &format!("there is no {} {name}", kind.as_str())),
    })
}

fn expected(program: &str, at: &str, wanted: &str) -> String {
    let found = match at.split_whitespace().next() {
        Some(word) => format!("{:?}", String::from_iter(word.chars().take(20))),
        None => "the end".into(),
    };
    locate(program, at, &format!("expected {wanted}, and found {found}"))
}

/// Prefixes `fault` with the place of `at`, which is part of `program` or else stands for its end.
fn locate(program: &str, at: &str, fault: &str) -> String {
    let start = at.as_ptr().addr().wrapping_sub(program.as_ptr().addr());
    let before = program.get(..start).unwrap_or(program);
    let line = 1 + before.matches('\n').count();
    let column = 1 + before.chars().rev().take_while(|character| *character != '\n').count();
    format!("line {line}, column {column} of the program: {fault}")
}

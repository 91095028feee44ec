//! A search query is read or refused with a cause, and a clause that matches everything changes nothing.

#![no_main]

use downbeat_core::execution_query::read;

libfuzzer_sys::fuzz_target!(|query: &str| match read(query) {
    Ok(asked) => assert_eq!(format!("{:?}", read(&format!("* AND {query}")).unwrap()), format!("{asked:?}")),
    Err(invalid) => assert!(!invalid.cause.is_empty()),
});

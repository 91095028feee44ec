//! Where a store is, and connections to it that misbehave.

use downbeat_store::{Store, StoreError};

use crate::database::Database;

fn refusal(location: &str) -> String {
    match Store::open(location, None, Database::sqlite().clock()) {
        Err(StoreError::Unusable(message)) => message,
        other => panic!("{:?}", other.map(|store| store.kind())),
    }
}

#[test]
fn a_mistyped_url_is_not_taken_for_a_file() {
    for location in ["postgres:/me:hunter2@127.0.0.1/db", "host=127.0.0.1 password=hunter2"] {
        let message = refusal(location);
        assert!(message.contains("postgres://USER") && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn the_systems_roots_are_not_trusted_without_the_servers_name() {
    let message = refusal("postgres://me@127.0.0.1:1/db?sslrootcert=system&sslmode=require");
    assert!(message.contains("verify-full"), "{message}");
}

#[test]
fn a_question_mark_in_the_password_does_not_hide_the_options() {
    let message = refusal("postgres://me:who?me@127.0.0.1:1/db?sslrootcert=absent.pem");
    assert!(message.contains("absent.pem"), "{message}");
}

#[test]
#[ignore = "needs PostgreSQL: run tests/run"]
fn a_connection_that_was_closed_while_idle_costs_no_request() {
    let database = Database::postgres();
    let store = database.open();
    database.sql(
        "SELECT pg_terminate_backend(pid, 60000)::int FROM pg_stat_activity \
         WHERE datname = current_database() AND application_name = 'downbeat'",
    );
    assert_eq!(store.read(|reader| reader.totals()).unwrap().runs, 0);
}

#[test]
#[ignore = "needs PostgreSQL: run tests/run"]
fn a_node_that_hangs_while_starting_keeps_no_other_from_starting() {
    let database = Database::postgres();
    let id = database.open().id().to_owned();
    let migration_lock = xxhash_rust::xxh3::xxh3_64(b"downbeat migration downbeat") >> 1;
    database.sql(&format!("SELECT 1 FROM pg_advisory_lock({migration_lock})"));
    let (location, clock, (sender, opened)) = (database.location.clone(), database.clock(), std::sync::mpsc::channel());
    std::thread::spawn(move || sender.send(Store::open(&location, None, clock).unwrap().id().to_owned()));
    assert_eq!(opened.recv_timeout(std::time::Duration::from_secs(60)), Ok(id));
}

//! One suite for both stores, on a clock that the tests move. The PostgreSQL half needs `DOWNBEAT_TEST_POSTGRES`.

/// Runs each named function, which takes a `World`, on SQLite and on PostgreSQL.
macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[test] fn $test() { super::$test(crate::world::World::on(crate::database::Database::sqlite())) })*
        }
        mod postgres {
            $(#[test] #[ignore = "needs PostgreSQL: run tests/run"]
            fn $test() { super::$test(crate::world::World::on(crate::database::Database::postgres())) })*
        }
    };
}

mod changes;
mod cluster;
mod connections;
mod correlation;
mod damage;
mod database;
mod downtime;
mod events;
mod history;
mod inputs;
mod jobs;
mod node;
mod one_offs;
mod pauses;
mod policies;
mod restore;
mod searches;
mod subscriptions;
mod world;

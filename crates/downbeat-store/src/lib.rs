//! Downbeat's transactions, on SQLite and PostgreSQL.

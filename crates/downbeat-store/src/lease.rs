//! Which shards are mine? Each node renews its own row, and takes or gives up shards until it holds its fair share.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{Shard, fair_share};
use downbeat_core::time::millis;

use crate::error::{Result, StoreError};
use crate::migrations::FORMAT;
use crate::sql::postgres::{END_STALLED, Schema};
use crate::sql::{Purpose, Row, Sql, params};
use crate::store::Store;

/// A transaction that has waited this long for the rest of a statement is one that its own node has given up on.
const LONGEST_STALL: Duration = Duration::from_secs(10);

/// What a node has after one renewal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// Changes when the node was given up for dead and has joined anew.
    pub node: i64,
    pub keep: Vec<Shard>,
    /// Held, but due to another node.
    pub surplus: Vec<Shard>,
    /// It holds all that it should.
    pub complete: bool,
    /// Shards that no live node holds.
    pub unowned: usize,
    pub database_time: Time,
}

pub struct Lease {
    sql: Sql,
    name: String,
    /// Nothing where this process is the only node there can be.
    length: Option<Duration>,
    node: i64,
    number: u8,
    leaving: bool,
    /// After an outage every lease has run out. Others get this long to renew theirs before they count as dead.
    spare_others_until: Time,
    had_trouble: bool,
    stalls_ended_at: Time,
    /// The advisory lock by which this store's transactions are known on PostgreSQL.
    transaction_lock: Option<i64>,
}

struct Member {
    id: i64,
    expired: bool,
    leaving: bool,
}

impl Lease {
    pub fn join(store: &Store, name: &str, length: Duration) -> Result<Lease> {
        let (sql, name) = (store.connect(length / 2)?, name.to_owned());
        let length = Some(length).filter(|_| !store.is_exclusive());
        let mut lease = Lease {
            sql,
            name,
            length,
            node: 0,
            number: 0,
            leaving: false,
            spare_others_until: Time::default(),
            had_trouble: false,
            stalls_ended_at: Time::default(),
            transaction_lock: store.schema().map(Schema::transaction_lock),
        };
        if length.is_none() {
            lease.sql.execute("DELETE FROM nodes", &[])?;
        }
        lease.number = lease.free_number()?;
        lease.register()?;
        // Of two nodes that chose the same number at once, the one that wrote it later is sure to see that.
        while lease.numbers_of_others()?.contains(&lease.number) {
            lease.number = lease.free_number()?;
            let renumbered = params![lease.node, u32::from(lease.number)];
            lease.sql.execute("UPDATE nodes SET number = $2 WHERE id = $1", &renumbered)?;
        }
        Ok(lease)
    }

    /// Differs from every other live node's.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// From the next renewal on, all of this node's shards are surplus.
    pub fn prepare_to_leave(&mut self) {
        self.leaving = true;
    }

    pub fn leave(&mut self) -> Result<()> {
        self.sql.execute("DELETE FROM nodes WHERE id = $1", &params![self.node])
    }

    /// Renews the lease and claims what is free. `node_time` is this node's own clock, to record its skew.
    pub fn renew(&mut self, node_time: impl Fn() -> Time) -> Result<Share> {
        let share = self.extend(node_time).and_then(|now| self.balance(now));
        self.had_trouble = share.is_err();
        share
    }

    fn expiry(&self, now: Time) -> Time {
        self.length.map_or(Time::MAX, |length| now + length)
    }

    fn numbers_of_others(&mut self) -> Result<Vec<u8>> {
        self.sql.query(
            "SELECT number FROM nodes WHERE id <> $1",
            &params![self.node],
            |row| Ok(row.get::<u32>()? as u8),
        )
    }

    fn free_number(&mut self) -> Result<u8> {
        let (taken, first) = (self.numbers_of_others()?, rand::random::<u8>());
        let free = (0..=u8::MAX).map(|step| first.wrapping_add(step)).find(|number| !taken.contains(number));
        free.ok_or_else(|| StoreError::Unusable("the cluster already has 256 nodes, one for each shard".into()))
    }

    /// A migration deletes every node's row. This is a write transaction, so that it fails if the format has moved on.
    fn register(&mut self) -> Result<()> {
        let (node, now) = (rand::random_range(1..1 << 53), self.sql.0.now()?);
        let row = params![
            node,
            u32::from(self.number),
            &*self.name,
            env!("CARGO_PKG_VERSION"),
            now,
            self.expiry(now),
            self.leaving,
            FORMAT
        ];
        let insert = "INSERT INTO nodes VALUES ($1, $2, $3, $4, $5, $6, 0, $7, $8)";
        self.sql.transaction(Purpose::Write, |sql, _| sql.execute(insert, &row))?;
        self.node = node;
        Ok(())
    }

    fn extend(&mut self, node_time: impl Fn() -> Time) -> Result<Time> {
        let now = self.sql.0.now()?;
        if self.had_trouble {
            self.spare_others_until = self.expiry(now);
        }
        let renewal = params![self.node, self.expiry(now), node_time().millis() - now.millis(), self.leaving];
        let update = "UPDATE nodes SET expires_at = $2, skew = $3, leaving = $4 WHERE id = $1 RETURNING id";
        if self.sql.value::<i64>(update, &renewal)?.is_none() {
            self.register()?;
        }
        Ok(now)
    }

    fn balance(&mut self, now: Time) -> Result<Share> {
        let read =
            |row: &mut Row| Ok(Member { id: row.get()?, expired: row.get::<Time>()? < now, leaving: row.get()? });
        let mut members = self.sql.query("SELECT id, expires_at, leaving FROM nodes", &[], read)?;
        let evicting = now >= self.spare_others_until && members.iter().any(|member| member.expired);
        self.end_stalls(now, evicting);
        if evicting {
            let dead: Vec<i64> =
                self.sql.column("DELETE FROM nodes WHERE expires_at < $1 RETURNING id", &params![now])?;
            members.retain(|member| !dead.contains(&member.id));
        }
        let owners: Vec<(Shard, Option<i64>)> =
            self.sql.query("SELECT shard, node FROM shards ORDER BY shard", &[], |row| Ok((row.get()?, row.get()?)))?;
        let held_by = |node: i64| owners.iter().filter(move |(_, owner)| *owner == Some(node)).map(|&(shard, _)| shard);
        let staying = members.iter().filter(|member| !member.leaving);
        let share =
            fair_share(self.node, &staying.map(|member| (member.id, held_by(member.id).count())).collect::<Vec<_>>());
        let mut unowned = Shard::COUNT - members.iter().map(|member| held_by(member.id).count()).sum::<usize>();
        let mut keep: Vec<Shard> = held_by(self.node).collect();
        if unowned > 0 && keep.len() < share {
            let claimed = self.claim(share - keep.len())?;
            unowned = unowned.saturating_sub(claimed.len());
            keep.extend(claimed);
        }
        let surplus = keep.split_off(share.min(keep.len()));
        Ok(Share { node: self.node, complete: keep.len() == share, keep, surplus, unowned, database_time: now })
    }

    /// Frees the locks of a node that froze, or was cut off, half-way through a statement.
    fn end_stalls(&mut self, now: Time, evicting: bool) {
        let Some((length, lock)) = self.length.zip(self.transaction_lock) else { return };
        if evicting || !(self.stalls_ended_at..self.stalls_ended_at + length).contains(&now) {
            self.stalls_ended_at = now;
            let longest = if evicting { length * 3 / 4 } else { LONGEST_STALL };
            match self.sql.column::<bool>(END_STALLED, &params![millis(longest), lock]) {
                Ok(ended) if ended.is_empty() => {}
                Ok(ended) => tracing::warn!(count = ended.len(), "ended transactions that a silent node left open"),
                Err(error) => tracing::debug!(%error, "could not look for stalled transactions"),
            }
        }
    }

    /// A shard that was released within the last lease was handed over, which is not downtime.
    fn claim(&mut self, count: usize) -> Result<Vec<Shard>> {
        let (node, length) = (self.node, self.length);
        self.sql.transaction(Purpose::Write, |sql, now| {
            // A shard that a frozen node's transaction still locks is left for a later round.
            let free = "SELECT shard, node FROM shards s WHERE NOT EXISTS (SELECT 1 FROM nodes n WHERE n.id = s.node) \
                ORDER BY shard LIMIT $1 {lock UPDATE SKIP LOCKED}";
            let free = sql.query(free, &params![count], |row| Ok((row.get::<Shard>()?, row.get::<Option<i64>>()?)))?;
            // Asked again under the lock, since a node that joined a moment ago was not in that statement's snapshot.
            let live: Vec<i64> = sql.column("SELECT id FROM nodes", &[])?;
            let free = free.into_iter().filter(|(_, owner)| owner.is_none_or(|owner| !live.contains(&owner)));
            let update = "UPDATE shards SET node = $2, since = CASE WHEN released_at >= $4 THEN since ELSE $3 END, \
                released_at = NULL {from rows} WHERE shard = $1 RETURNING shard";
            let handed_over_since = length.map_or(Time::MAX, |length| now - length);
            sql.bulk_query(update, free.map(|(shard, _)| params![shard, node, now, handed_over_since]), |row| row.get())
        })
    }
}

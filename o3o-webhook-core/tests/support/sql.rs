//! An application's own connection to the store's database, of either kind.
#![allow(dead_code, reason = "each test program uses its own part")]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rusqlite::Connection;
use tokio_postgres::{Client, NoTls, types::Type};

const COMPLETE: &str = "INSERT INTO o3o_completions (token) VALUES ($1)";

/// An error is the database's message. Dropping the connection rolls back.
pub enum Sql {
    Sqlite(Arc<Mutex<Connection>>),
    Postgres(Client),
}

impl Sql {
    /// Takes a store's location.
    pub async fn connect(location: &str) -> Result<Self, String> {
        if let Some(path) = location.strip_prefix("sqlite:") {
            let connection = Connection::open(path).unwrap();
            connection.busy_timeout(Duration::from_secs(20)).unwrap();
            return Ok(Self::Sqlite(Arc::new(connection.into())));
        }
        let (client, connection) = tokio_postgres::connect(location, NoTls).await.map_err(message)?;
        tokio::spawn(connection);
        Ok(Self::Postgres(client))
    }

    pub async fn run(&self, sql: &str) -> Result<(), String> {
        let sql = sql.to_owned();
        match self {
            Self::Sqlite(connection) => blocking(connection, move |it| it.execute_batch(&sql)).await,
            Self::Postgres(client) => client.batch_execute(&sql).await.map_err(message),
        }
    }

    pub async fn number(&self, sql: &'static str) -> Result<i64, String> {
        match self {
            Self::Sqlite(connection) => blocking(connection, move |it| it.query_row(sql, [], |row| row.get(0))).await,
            Self::Postgres(client) => Ok(client.query_typed(sql, &[]).await.map_err(message)?[0].get(0)),
        }
    }

    pub async fn begin(&self) -> Result<(), String> {
        self.run(if matches!(self, Self::Sqlite(_)) { "BEGIN IMMEDIATE" } else { "BEGIN" }).await
    }

    /// On SQLite it does not yield while it has the file's lock.
    pub async fn transaction(&self, statements: &[String]) -> Result<(), String> {
        if let Self::Sqlite(_) = self {
            return self.run(&format!("BEGIN IMMEDIATE; {}; COMMIT", statements.join(";"))).await;
        }
        self.begin().await?;
        for statement in statements {
            self.run(statement).await?;
        }
        self.run("COMMIT").await
    }

    pub async fn complete(&self, token: impl Into<Option<&str>>) -> Result<(), String> {
        let token = token.into().map(str::to_owned);
        match self {
            Self::Sqlite(connection) => blocking(connection, |it| it.execute(COMPLETE, [token]).map(drop)).await,
            Self::Postgres(it) => it.query_typed(COMPLETE, &[(&token, Type::TEXT)]).await.map(drop).map_err(message),
        }
    }
}

/// The URL of a new, empty database, by way of the server or pooler in this variable.
pub async fn new_database(way: &str) -> Result<String, String> {
    let variable = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is unset: use .ci/postgres"));
    let name = format!("once_{}", fastrand::u64(..));
    Sql::connect(&variable("O3O_TEST_POSTGRES")).await?.run(&format!("CREATE DATABASE {name}")).await?;
    Ok(format!("{}/{name}", variable(way).rsplit_once('/').unwrap().0))
}

async fn blocking<T: Send + 'static>(
    connection: &Arc<Mutex<Connection>>,
    work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
) -> Result<T, String> {
    let connection = connection.clone();
    let result = tokio::task::spawn_blocking(move || work(&connection.lock().unwrap())).await.unwrap();
    result.map_err(|error| error.to_string())
}

fn message(error: tokio_postgres::Error) -> String {
    error.as_db_error().map_or(error.to_string(), |it| format!("{} ({})", it.message(), it.code().code()))
}

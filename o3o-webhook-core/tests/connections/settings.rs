//! A location and the `PG*` variables give the session that they give psql, or an error that names the setting.

use std::process::Command;
use std::{env, fs};

use o3o_webhook_core::store;

use crate::certificates::Certificates;
use crate::cluster::{Cluster, client, psql};

const PASSWORD: &str = r"hunter2 ?&=@/'\%";
/// The newest session but those of `o3o`, as which the tests look.
const SESSION: &str = "SELECT format('%s on %s as %s by %s', usename, datname, application_name,
        CASE WHEN client_addr IS NULL THEN 'socket' ELSE coalesce(version, 'plain text') END)
    FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE usename <> 'o3o' ORDER BY backend_start DESC LIMIT 1";

/// Whether this process is the child of `open_in_child`, and has done its work.
async fn ran_as_child() -> bool {
    let Ok(location) = env::var("CHILD_LOCATION") else { return false };
    match store::open(&location).await {
        Ok(_store) => {
            let session = client(&env::var("CHILD_SERVER").unwrap()).await.query_one(SESSION, &[]).await.unwrap();
            eprint!("{}", session.get::<_, &str>(0));
        }
        Err(error) => eprint!("{}", crate::text(error)),
    }
    true
}

/// The session or the error. It runs the current test again, as a process cannot safely change its own environment.
fn open_in_child(server: &str, location: &str, variables: &[(&str, &str)]) -> String {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--include-ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]).env_clear();
    child.envs([("HOME", "/nonexistent"), ("CHILD_SERVER", server), ("CHILD_LOCATION", location)]);
    String::from_utf8(child.envs(variables.iter().copied()).output().unwrap().stderr).unwrap()
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_location_and_the_variables_give_psqls_session() {
    if ran_as_child().await {
        return;
    }
    let cluster = Cluster::start(PASSWORD).await;
    client(&cluster.url()).await.batch_execute(r#"CREATE DATABASE "tài liệu""#).await.unwrap();
    let (port, home) = (cluster.port.to_string(), cluster.home.to_str().unwrap());
    let (socket, root) = (home.replace('/', "%2F"), format!("{home}/ca.crt"));
    let url = format!("postgres://guarded@127.0.0.1:{port}/postgres");
    let (tls, plain, local) =
        ("postgres as app by TLSv1.3", "postgres as app by plain text", "postgres as app by socket");
    let everything = [("PGHOST", "localhost"), ("PGHOSTADDR", "127.0.0.1"), ("PGPORT", &port), ("PGUSER", "guarded")];
    let checked = [("PGDATABASE", "postgres"), ("PGSSLMODE", "verify-full"), ("PGSSLROOTCERT", &root)];
    let wrong = ("PGPASSWORD", "wrong");
    let cases: [(String, &[_], &str); 13] = [
        (url.clone(), &[], tls),
        ("postgresql://".to_owned(), &[&everything[..], &checked].concat(), tls),
        (url.replace('@', r":hunter2%20?&=%40%2F'\%25@"), &[wrong, ("PGPASSFILE", "/nonexistent")], tls),
        (
            format!(r"host = 127.0.0.1 port={port} user=guarded dbname=postgres password='hunter2 ?&=@/\'\\%'"),
            &[wrong],
            tls,
        ),
        (
            format!(r"host=127.0.0.1 port={port} user=guarded dbname=postgres password=hunter2\ ?&=@/'\\%"),
            &[wrong],
            tls,
        ),
        (format!("hostaddr=127.0.0.1 port={port} user=guarded dbname='tài liệu'"), &[], "tài liệu as app by TLSv1.3"),
        (format!("postgres://guarded@localhost:{port}/postgres?host={home}"), &[], local),
        (format!("postgres://guarded@{socket}:{port}/postgres?sslmode=verify-full"), &[], local),
        (format!("postgres://nobody@127.0.0.1/none?port={port}&user=guarded&dbname=postgres"), &[], tls),
        (url.clone(), &[("PGSSLMODE", "disable")], plain),
        (format!("{url}?sslmode=disable&gssencmode=disable&client_encoding=utf8"), &[("PGSSLMODE", "require")], plain),
        (url.clone(), &[("PGSSLMAXPROTOCOLVERSION", "TLSv1.2")], "postgres as app by TLSv1.2"),
        (format!("{url}?application_name=a%26b&fallback_application_name=c"), &[], "postgres as a&b by TLSv1.3"),
    ];
    for (location, variables, session) in cases {
        let variables = [&[("PGPASSWORD", PASSWORD), ("PGAPPNAME", "app")], variables].concat();
        let session = format!("guarded on {session}");
        assert_eq!(psql(&location, &variables, SESSION).as_ref(), Some(&session), "psql on {location}");
        assert_eq!(open_in_child(&cluster.url(), &format!("{location}\r\n"), &variables), session, "{location}");
    }

    let demands = [
        (("PGSSLMODE", "verify-full"), "certificate verify failed"),
        (("PGREQUIRESSL", "1"), "certificate verify failed"),
        (("PGSSLROOTCERT", &root), "IP address mismatch"),
        (("PGOPTIONS", "-c default_transaction_isolation=serializable"), "read committed"),
        (("PGPASSWORD", "\"\""), "password missing"),
    ];
    for (variable, fault) in demands {
        let error = open_in_child(&cluster.url(), &url, &[("PGPASSWORD", PASSWORD), variable]);
        assert!(error.contains(fault), "{variable:?}: {error}");
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn roots_and_client_certificates_are_found_where_psql_finds_them() {
    if ran_as_child().await {
        return;
    }
    let (cluster, certificates, home) = (Cluster::start("-").await, Certificates::make(), tempfile::tempdir().unwrap());
    cluster.present(&certificates, "other-name");
    let (folder, root) = (home.path().join(".postgresql"), certificates.path("ca", "crt"));
    let url =
        format!("postgres://certified@127.0.0.1:{}/postgres?sslmode=verify-ca&application_name=app", cluster.port);
    let open =
        || open_in_child(&cluster.url(), &url, &[("HOME", home.path().to_str().unwrap()), ("SSL_CERT_FILE", &root)]);
    assert!(open().contains("IP address mismatch"), "under a system root, the name is checked too");

    fs::create_dir(&folder).unwrap();
    for (to, from, ending) in [("root", "ca", "crt"), ("postgresql", "client", "crt"), ("postgresql", "client", "key")]
    {
        fs::copy(certificates.path(from, ending), folder.join(to).with_extension(ending)).unwrap();
    }
    assert_eq!(open(), "certified on postgres as app by TLSv1.3");
    fs::write(folder.join("root.crl"), "").unwrap();
    assert!(open().ends_with("root.crl\": revocation lists are not supported"));
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name() {
    if ran_as_child().await {
        return;
    }
    // A socket that does not exist, so that nothing is reached if a check is missing.
    let folder = tempfile::tempdir().unwrap();
    let host = folder.path().to_str().unwrap();
    let url = format!("postgres://app:hunter2@{}/app", host.replace('/', "%2F"));
    let refused = |location: &str, variables: &[_], fault: &str| {
        assert_eq!(open_in_child("", location, variables), format!("the store failed: the Postgres {fault}"));
    };
    let modes = "must be one of: disable, allow, prefer, require, verify-ca, verify-full";
    for name in ["PGSERVICE", "PGSSLCRL", "PGSSLCRLDIR", "PGREQUIREAUTH", "PGREQUIREPEER", "PGPASSFILE"] {
        refused(&format!("host={host}"), &[(name, "x")], &format!("setting {name} is not supported"));
    }
    refused(&url, &[("PGSSLMODE", "verify_full")], &format!("setting PGSSLMODE {modes}"));
    refused(&url, &[("PGGSSENCMODE", "require")], "setting PGGSSENCMODE must be one of: disable, prefer");
    refused(&format!("{url}?sslmode="), &[("PGSSLMODE", "verify-full")], &format!("setting sslmode {modes}"));
    let options = [
        ("pgbouncer=true", "setting pgbouncer is not supported"),
        ("sslcertmode=require", "setting sslcertmode must be one of: allow, disable"),
        ("target_session_attrs=standby", "setting target_session_attrs must be one of: any, read-write, primary"),
        ("connect_timeout=5s", "setting connect_timeout must be a whole number"),
        ("port=65536", "setting port must be numbers up to 65535"),
        ("port=1,2", "settings host, hostaddr and port differ in their number of items"),
        ("hostaddr=db", "setting hostaddr must be IP addresses"),
        ("user=%FF", "setting user is not UTF-8"),
        ("sslmode", "location has an option with no `=`"),
        ("password=100%", "location has a `%` that starts no escape: write it as %25"),
    ];
    for (option, fault) in options {
        refused(&format!("{url}?{option}"), &[], fault);
    }
    let unescaped = "setting host has an `@` in it: in a URL's user or password, write `@` as %40 and `/` as %2F";
    refused(&url.replace("hunter2", "a@hunter2"), &[], unescaped);
    refused("postgres://[::1/app", &[], "location has an IPv6 address that does not end in `]`");
    refused(&format!("host={host} password='hunter2"), &[], "location has a quote that is not closed");
    let unquoted =
        "location is neither postgres://… nor name=value pairs, in which a value with a space needs 'quotes'";
    refused(&format!("host={host} password=a hunter2 user=app"), &[], unquoted);
}

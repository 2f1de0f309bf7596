//! Real programs of the host in a `local` sandbox with limits.

use sandboxd_tests::{Rig, Sandbox, Target, host};

const MIB: u64 = 1 << 20;

/// Keeps 4 MB alive while it allocates 1 GB, and then prints its heap's limit and its number of CPUs.
const CHURN: &str = r#"
public class Churn {
    public static void main(String[] arguments) {
        byte[][] live = new byte[1000][];
        for (int i = 0; i < 250_000; i++) live[i % live.length] = new byte[4000];
        System.out.println(Runtime.getRuntime().maxMemory() + " " + Runtime.getRuntime().availableProcessors());
    }
}"#;

fn limited(rig: Rig, memory: &str) -> Sandbox {
    Target::Local.sandbox_in(rig, &["--memory", memory, "--cpus", "1"])
}

#[track_caller]
fn two_numbers(printed: &str) -> (u64, u64) {
    let (first, second) = printed.trim().split_once(' ').expect(printed);
    (
        first.parse().expect(printed),
        second.parse().expect(printed),
    )
}

#[test]
#[ignore = "run by tests/run"]
fn java_with_little_live_data_survives_a_small_memory_limit() {
    let sandbox = limited(Rig::default(), "256MiB");
    sandbox.put(&[("Churn.java", CHURN)]);

    let (heap, cpus) = two_numbers(&sandbox.sh("java Churn.java"));

    assert!(heap <= 128 * MIB, "{heap}");
    assert_eq!(cpus, 1);
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_maven_compiles_a_project_within_its_limits() {
    let pom = "<project>
        <modelVersion>4.0.0</modelVersion>
        <groupId>test</groupId><artifactId>churn</artifactId><version>1</version>
        <properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>
    </project>";
    let sandbox = limited(Rig::default(), "512MiB");
    sandbox.put(&[("pom.xml", pom), ("src/main/java/Churn.java", CHURN)]);

    sandbox.sh("mvn --batch-mode --offline -Dmaven.repo.local=/usr/share/maven-repo compile");
    let (heap, cpus) = two_numbers(&sandbox.sh("java -cp target/classes Churn"));

    assert!(heap <= 256 * MIB, "{heap}");
    assert_eq!(cpus, 1);
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_npm_runs_a_project_whose_heap_fits_the_limit() {
    let churn = "module.exports = () => {
        const live = [];
        for (let i = 0; i < 250000; i++) live[i % 1000] = new Array(500).fill(i);
    }";
    let main = "require('churn')();
        console.log(`${require('v8').getHeapStatistics().heap_size_limit} ${process.constrainedMemory()}`)";
    let sandbox = limited(Rig::default(), "512MiB");
    sandbox.put(&[
        (
            "churn/package.json",
            r#"{"name": "churn", "version": "1.0.0"}"#,
        ),
        ("churn/index.js", churn),
        ("package.json", r#"{"scripts": {"test": "node main.js"}}"#),
        ("main.js", main),
    ]);

    sandbox.sh("npm install --offline --install-links ./churn");
    let (heap, limit) = two_numbers(&sandbox.sh("npm test --silent"));

    assert!(heap < 512 * MIB, "{heap}");
    assert_eq!(limit, 512 * MIB);
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_conda_go_installs_a_program_that_follows_the_cpu_limit() {
    // Go never goes below two threads, so on a small machine only the open file shows that it follows the quota.
    let main = r#"package main
        import ("fmt"; "os"; "path/filepath"; "runtime")
        func main() {
            fmt.Println(runtime.GOMAXPROCS(0) <= 2)
            descriptors, _ := filepath.Glob("/proc/self/fd/*")
            for _, descriptor := range descriptors {
                file, _ := os.Readlink(descriptor)
                if name := filepath.Base(file); name == "cpu.max" || name == "cpu.cfs_quota_us" {
                    quota, _ := os.ReadFile(file)
                    fmt.Print(string(quota))
                }
            }
        }"#;
    let rig = Rig::default();
    let prefix = host::prefix_of("go").display().to_string();
    rig.configure(&format!(
        "profile.default.sandbox.host_paths = ['{prefix}']"
    ));
    let sandbox = limited(rig, "512MiB");
    sandbox.put(&[("go.mod", "module threads\ngo 1.25\n"), ("main.go", main)]);

    sandbox.sh(&format!("CGO_ENABLED=0 {prefix}/bin/go install"));
    let printed = sandbox.sh("threads");

    assert!(printed.starts_with("true\n100000"), "{printed}");
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_postgresql_answers_a_parallel_query_on_its_default_socket() {
    let sandbox = limited(Rig::default(), "256MiB");
    let query = "create table numbers as select generate_series(1, 200000) n;
        set parallel_setup_cost = 0; set parallel_tuple_cost = 0; set min_parallel_table_scan_size = 0;
        explain (analyze) select count(*) from numbers a join numbers b using (n);
        select count(*) from numbers a join numbers b using (n);";
    sandbox.put(&[("query.sql", query)]);

    sandbox.sh(
        "set -e; PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
        initdb --no-sync data; pg_ctl start --pgdata data --log log",
    );
    let printed = sandbox.sh("createdb && psql --no-align --tuples-only --file query.sql");

    assert!(
        printed.contains("Workers Launched: 2") && printed.ends_with("\n200000\n"),
        "{printed}"
    );
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_headless_chromium_runs_a_pages_script_and_takes_a_screenshot() {
    let sandbox = limited(Rig::default(), "1GiB");
    let page = "<body><script>document.body.textContent = 'answer ' + 6 * 7</script>";
    sandbox.put(&[("page.html", page)]);
    let chromium = "chromium --headless --no-sandbox";

    let dom = sandbox.sh(&format!("{chromium} --dump-dom page.html"));
    sandbox.sh(&format!("{chromium} --screenshot=page.png page.html"));

    assert!(dom.contains("answer 42"), "{dom}");
    assert!(sandbox.get("page.png").starts_with(b"\x89PNG"));
}

//! What ten times the work costs. The floor of each row is the same with a tenth.

use std::time::Duration;

use sandboxd_tests::{Api, Sandbox, Target, host};
use serde_json::{Value, json};

use crate::{compare, direct, figures::heading, report_memory, succeed, timed};

/// What is to grow with the work may take ten times as long, and what is not as long, with a fifth on top for noise.
const LINEAR: Option<f64> = Some(12.0);
const FLAT: Option<f64> = Some(1.2);

struct Side {
    sandbox: Sandbox,
    api: Api,
    scale: usize,
}

impl Side {
    fn call(&self, tool: &str, input: Value) -> Duration {
        timed(|| assert_eq!(self.api.call(&self.sandbox.id, tool, &input).status, "ok"))
    }

    fn command(&self, arguments: &[&str]) -> Duration {
        direct(&mut self.sandbox.rig.command(arguments))
    }
}

pub(crate) fn measure() {
    heading("Growth, beside a tenth of the work");
    let sides = [10, 1].map(|scale| {
        let sandbox = Target::Local.sandbox();
        Side {
            api: Api::connect(&sandbox.rig),
            sandbox,
            scale,
        }
    });
    let row = |what: &str, goal, rounds, work: &dyn Fn(&Side) -> Duration| {
        compare(what, goal, rounds, || work(&sides[0]), || work(&sides[1]))
    };
    let call = |side: &Side| side.call("bash", json!({"command": "true"}));

    for Side {
        sandbox,
        api,
        scale,
    } in &sides
    {
        succeed(
            api,
            &sandbox.id,
            &format!(
                "for n in $(seq {}); do mkdir $n; seq 3000 | (cd $n; split -l 30); done",
                scale * 50
            ),
        );
    }
    row("grep in 50,000 files", LINEAR, 20, &|side| {
        side.call("grep", json!({"pattern": "^2345$"}))
    });
    row("glob in 50,000 files", LINEAR, 20, &|side| {
        side.call("glob", json!({"pattern": "**/xa*"}))
    });
    row("1 GB of output as a tool call", LINEAR, 3, &|side| {
        side.call(
            "bash",
            json!({"command": format!("yes {} | head -c {}00000000", "0123456789".repeat(4), side.scale)}),
        )
    });
    report_memory(
        "Peak of the controller, after that",
        host::memory_kib(sides[0].sandbox.rig.controller_pid(), "VmHWM"),
        64,
    );

    for side in &sides {
        (0..side.scale * 10_000).for_each(|_| _ = side.call("todo_write", json!({"todos": []})));
    }
    row("A call, after 100,000 others", FLAT, 2000, &call);
    row("`log` of those", LINEAR, 5, &|side| side.command(&["log"]));
    row("The controller's start, after those", FLAT, 30, &|side| {
        side.command(&["stop"]);
        side.command(&["todos", &side.sandbox.id])
    });

    let sides = sides.map(|side| Side {
        api: Api::connect(&side.sandbox.rig),
        ..side
    });
    let row = |what: &str, goal, rounds, work: &dyn Fn(&Side) -> Duration| {
        compare(what, goal, rounds, || work(&sides[0]), || work(&sides[1]))
    };
    for side in &sides {
        (1..side.scale * 50).for_each(|_| drop(side.api.create()));
    }
    row("A call, among 500 sandboxes", FLAT, 2000, &call);
    row("One more sandbox", FLAT, 100, &|side| {
        let mut id = String::new();
        let took = timed(|| id = side.api.create());
        side.api.remove(id);
        took
    });
    row("`ls` of those", LINEAR, 30, &|side| side.command(&["ls"]));
}

// Prints a call's plan, or its refusal, as a line of JSON. A buffer's handle is its name.
macro_rules! print_plan {
    ($host:ident, $device:expr, $arrays:expr, $sizes:expr) => {{
        use $host::*;
        let list = |items: Vec<String>| items.join(", ");
        let outcome = Kernel::new(&$device).and_then(|kernel| Ok((kernel, kernel.plan(&$arrays, &$sizes)?)));
        match outcome {
            Err(error) => println!("{{\"refusal\": {:?}}}", error.to_string()),
            Ok((kernel, plan)) => {
                let binding = |x: &Binding<&str>| {
                    let name = match x.resource {
                        Resource::Params => "params".into(),
                        Resource::Given(name) => name.to_string(),
                        Resource::Scratch(name) => format!("scratch {name}"),
                    };
                    format!("[{}, {name:?}, {}, {}]", x.binding, x.offset, x.size)
                };
                let submission = |Submission { params, dispatches }: &Submission<&str>| {
                    let hex: String = params.iter().map(|byte| format!("{byte:02x}")).collect();
                    let launches = dispatches.iter().map(|x| format!(
                        "{{\"entry\": {:?}, \"grid\": {:?}, \"params\": {hex:?}, \"bindings\": [{}]}}",
                        x.entry_point, x.workgroups, list(x.bindings.iter().map(binding).collect())));
                    format!("[{}]", list(launches.collect()))
                };
                println!(
                    "{{\"arch\": {:?}, \"source\": {:?}, \"scratch\": [{}], \"copies\": [{}], \"submissions\": [{}]}}",
                    kernel.arch(),
                    plan.program.source_for_wgpu(),
                    list(plan.scratch.iter().map(|x| format!("[{:?}, {}, {}]", x.name, x.size, x.clear)).collect()),
                    list(plan.copies.iter().map(|x| format!("[{:?}, {}, \"scratch {}\", {}, {}]",
                        x.source, x.source_offset, x.scratch, x.scratch_offset, x.size)).collect()),
                    list(plan.submissions.iter().map(submission).collect()),
                );
            }
        }
    }};
}

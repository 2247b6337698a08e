//! The benchmarks' charts, as SVG files under target/bench.

pub use podpick_measure::plot::Bar;

const FOLDER: &str = "target/bench";

pub fn bars(name: &str, title: &str, panels: &[(String, Vec<Bar>)]) -> anyhow::Result<()> {
    std::fs::create_dir_all(FOLDER)?;
    let path = format!("{FOLDER}/{name}.svg");
    std::fs::write(&path, podpick_measure::plot::bars(title, panels)?)?;
    println!("\nPlotted in {path}");
    Ok(())
}

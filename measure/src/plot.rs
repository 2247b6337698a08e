//! Bar charts, as SVG.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::stats::quantile;

const ROW: i32 = 20;
const OURS: RGBColor = RGBColor(0x2b, 0x6c, 0xd0);
const OTHERS: RGBColor = RGBColor(0xb0, 0xb4, 0xba);

pub struct Bar {
    pub name: String,
    pub value: f64,
    /// Half the width of its confidence interval.
    pub margin: f64,
    pub is_ours: bool,
}

/// Each panel is a title and its bars, and has a scale of its own. A bar that would dwarf the rest is cut off.
pub fn bars(title: &str, panels: &[(String, Vec<Bar>)]) -> anyhow::Result<String> {
    let mut svg = String::new();
    draw(&mut svg, title, panels)?;
    Ok(svg)
}

fn draw(svg: &mut String, title: &str, panels: &[(String, Vec<Bar>)]) -> anyhow::Result<()> {
    let rows: usize = panels.iter().map(|(_, bars)| bars.len() + 2).sum();
    let area = SVGBackend::with_string(svg, (720, ROW as u32 * (rows as u32 + 2))).into_drawing_area();
    area.fill(&WHITE)?;
    let text = |text: &str, size: u32, at, side| {
        area.draw_text(text, &TextStyle::from(("sans-serif", size)).pos(Pos::new(side, VPos::Center)), at)
    };
    text(title, 19, (12, ROW), HPos::Left)?;
    let mut y = ROW;
    for (title, bars) in panels {
        y += 2 * ROW;
        text(title, 16, (12, y - 4), HPos::Left)?;
        let values: Vec<_> = bars.iter().map(|bar| bar.value).collect();
        let furthest = bars.iter().map(|bar| bar.value + bar.margin).fold(0.0, f64::max);
        let top = furthest.min(4.0 * quantile(&values, 0.5)).max(f64::MIN_POSITIVE);
        let x = |value: f64| 170 + (value.clamp(0.0, top) / top * 450.0) as i32;
        for bar in bars {
            y += ROW;
            text(&bar.name, 14, (162, y), HPos::Right)?;
            area.draw(&Rectangle::new(
                [(x(0.0), y - 7), (x(bar.value), y + 7)],
                if bar.is_ours { OURS } else { OTHERS }.filled(),
            ))?;
            area.draw(&PathElement::new(
                [(x(bar.value - bar.margin), y), (x(bar.value + bar.margin), y)],
                BLACK,
            ))?;
            let decimals = usize::from(bar.value < 100.0);
            text(
                &format!("{}{:.decimals$}", if bar.value > top { "… " } else { "" }, bar.value),
                14,
                (x(bar.value + bar.margin) + 6, y),
                HPos::Left,
            )?;
        }
    }
    area.present()?;
    Ok(())
}

//! jq gives jq's answers, and no expression can take the process down.

use downbeat_core::expr::{Datum, Expr, ExprError, Limit};

fn eval(text: &str, input: &str) -> Result<String, ExprError> {
    let expr = Expr::compile(text, &[]).unwrap_or_else(|invalid| panic!("{text}: {invalid}"));
    expr.eval(&Datum::parse(input).unwrap(), &[]).map(|result| result.to_json())
}

fn refusal(text: &str) -> String {
    Expr::compile(text, &["input"]).unwrap_err().to_string()
}

/// Each line is an expression, its input and jq's output, with tabs between.
#[test]
fn gives_the_answers_that_jq_gives() {
    for line in include_str!("expr.tsv").lines() {
        let [text, input, output] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert_eq!(eval(text, input).as_deref(), Ok(output), "{text}");
    }
}

#[test]
fn numbers_keep_their_digits() {
    let json = r#"{"id":123456789012345678901234567890,"price":1.10}"#;
    assert_eq!(eval("{id, price}", json).unwrap(), json);
    assert_eq!(eval(".id + 1", json).unwrap(), "123456789012345678901234567891");
}

#[test]
fn gives_one_result_or_says_why_not() {
    assert_eq!(eval("${ empty }", "1").unwrap(), "null");
    assert_eq!(eval("1, 2", "1"), Err(ExprError::Several));
    assert_eq!(eval("repeat(1)", "1"), Err(ExprError::Several));
    assert_eq!(eval(".a.b", r#"{"a":1}"#).unwrap_err().to_string(), r#"cannot index 1 with "b""#);
    assert_eq!(eval(r#""x" * 999 | .a"#, "1").unwrap_err().to_string(), r#"cannot index a large string with "a""#);
    assert_eq!(eval(r#"error("no stock")"#, "1").unwrap_err().to_string(), "no stock");
    assert!(eval("1 / 0", "1").is_err());
}

#[test]
fn variables_go_by_position_and_now_is_one_of_them() {
    let expr = Expr::compile("[$c, $a, now]", &["a", "b", "c", "now"]).unwrap();
    let values = ["a", "b", "c", "noon"].map(Datum::from);
    assert_eq!(expr.eval(&Datum::Null, &values).unwrap().to_json(), r#"["c","a","noon"]"#);
    assert!(expr.uses_variable("a") && !expr.uses_variable("b"));
    assert!(refusal("now").contains("no `now` here"));
}

#[test]
fn nothing_reaches_outside() {
    for text in
        ["env", "$ENV", "input", "inputs", "halt", "halt_error", "debug", "stderr", "localtime", "input_filename"]
    {
        assert!(refusal(text).contains("unknown"), "{text}");
    }
    assert!(refusal(r#"include "a"; ."#).contains("invalid jq"));
}

#[test]
fn mistakes_are_explained() {
    assert_eq!(refusal(".a |"), "invalid jq: expected term at the end");
    assert_eq!(refusal("[.a"), "invalid jq: expected closing bracket at the end");
    assert!(refusal("$inptu").contains(r#"did you mean "$input""#));
    assert!(refusal("ascii_upcas").contains("did you mean ascii_upcase/0"));
}

#[test]
fn runaway_expressions_end_at_a_limit() {
    let steps = Limit::Steps(1_000_000);
    for (text, limit) in [
        ("def f: f; f", steps),
        ("def f: try f catch f; f", Limit::Recursion),
        ("def f: 1 + f; f", Limit::Recursion),
        ("def f: [f]; f", Limit::Recursion),
        ("def f(g): f(g | .); f(.)", Limit::Recursion),
        ("def f: .a | f; f = 1", Limit::Recursion),
        ("[range(1e18)]", steps),
        ("[limit(1e9; repeat(1))]", steps),
        ("last(range(0; 1; 0))?", steps),
        (r#""x" * 4000000000"#, Limit::Size),
        (r#""x" | until(false; . + .)"#, steps),
        (r#""\"" | until(false; tojson)"#, steps),
        ("[1] | until(false; . + .)", steps),
        ("until(false; [., .])", Limit::Size),
        ("until(false; {a: ., b: .})", Limit::Size),
        ("until(false; [.])", Limit::Depth),
        ("path(last(recurse(.a)))", Limit::Depth),
        ("path(getpath([range(50000)]))", Limit::Depth),
        (".[1e15] = 1", Limit::Size),
        ("2 | until(false; . * .)", Limit::Digits),
        ("last(limit(10000; repeat(1e308 | floor)))", steps),
        (r#""x" * 9000000 | explode"#, steps),
        (r#"("x" * 1000000) as $s | [range(1000) | 0] | join($s)"#, Limit::Size),
        ("[range(9000)] | contains(reverse)", steps),
        (r#""a" * 1000000 | test("(a{1,99}){1,99}b")"#, steps),
        (r#""É" * 20000 | gsub("\\B.*[^É]|É"; "")"#, steps),
    ] {
        assert_eq!(eval(text, "null"), Err(ExprError::Limit(limit)), "{text}");
    }
}

#[test]
fn deeply_nested_text_is_refused_or_run_but_never_overflows() {
    let nest = |open: &str, close: &str, times| format!("{}1{}", open.repeat(times), close.repeat(times));
    for (open, close) in [("[", "]"), ("(", ")"), ("-", ""), ("1+", ""), (".|", ""), ("try ", ""), ("\"\\(", ")\"")] {
        for times in [13, 19, 38, 16_000 / (open.len() + close.len())] {
            let result = Expr::compile(&nest(open, close, times), &[]).unwrap().eval(&Datum::Null, &[]);
            assert!(matches!(result, Ok(_) | Err(ExprError::Limit(_))), "{open} {times}: {result:?}");
        }
    }
    assert!(refusal(&nest("[", "]", 100_000)).contains("16 KiB"));
    assert!(refusal(&".a".repeat(5000)).contains("64 parts"));
    assert!(refusal(&format!(". as {} | 1", nest("[", "]", 5000).replace('1', "$a"))).contains("64 parts"));
    assert!(Datum::parse(&nest("[", "]", 100_000)).unwrap_err().cause.contains("200 levels"));
    assert!(Datum::parse(&"9".repeat(100_000)).unwrap_err().cause.contains("400 digits"));
}

#[test]
fn honest_work_on_large_input_is_within_the_limits() {
    let orders: Vec<_> =
        (0..10_000).map(|id| format!(r#"{{"id":{id},"shop":"s{}","total":{id}.5}}"#, id % 50)).collect();
    let orders = format!("[{}]", orders.join(","));
    for (text, output) in [
        ("group_by(.shop) | map({shop: .[0].shop, sum: map(.total) | add}) | length", "50"),
        ("INDEX(.id) | length", "10000"),
        (&format!("{{{}}} | length", (0..1000).map(|n| format!("k{n}: 1")).collect::<Vec<_>>().join(",")), "1000"),
        (&format!(r#"@uri "{}\(" ")" | .[-6:]"#, r"a\n".repeat(1000)), r#""\na\n%20""#),
        ("reduce .[] as $order ({}; .[$order.shop] += [$order.id]) | .s7 | length", "200"),
        (r#"map("\(.id)") | add | length"#, "38890"),
        ("del(.[] | select(.id % 10 == 0)) | length", "9000"),
        (&format!("[{}1] | length", "1,".repeat(2000)), "2001"),
    ] {
        assert_eq!(eval(text, &orders).as_deref(), Ok(output), "{text}");
    }
}

#[test]
fn only_json_is_read_as_json() {
    for text in ["", "NaN", "{1:2}", "[1,]", "1 2", "01", "+1", "\"\n\"", "# note\n1", "tru"] {
        assert!(Datum::parse(text).is_err(), "{text:?}");
    }
    assert_eq!(Datum::parse("\u{feff} [1,\r\n\"\\u00e9\\n\"] ").unwrap().to_json(), "[1,\"é\\n\"]");
}

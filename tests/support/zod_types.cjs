// Varied zod types, each with JSON values that it accepts.
//
// With no input, this prints each type's schema and values. Given a JSON array of [name, text]
// pairs, it prints what zod finds wrong with each text, or "".
const { z } = require("zod");

const id = "3f2b8c1e-9d4a-4b7e-a1c3-5e6f7a8b9c0d";
const colour = z.enum(["red", "grün", "blue/ish"]);
const tree = z.object({ label: z.string(), get children() { return z.array(tree).max(2).optional(); } });
const person = z.object({ name: z.string() }).meta({ id: "Person" });
const cat = z.object({ kind: z.literal("cat"), lives: z.int().min(0).max(9) });
const dog = z.object({ kind: z.literal("dog").default("dog"), good: z.boolean().optional() });
const draft4 = { target: "draft-4" };
const draft7 = { target: "draft-7" };

const types = {
  "text": [z.string().min(1).max(12), ["Zürich 😀/"]],
  "pattern": [z.string().regex(/^(?<area>\d{3})\/[\w.]+$/), ["030/a.b"]],
  "letters": [z.string().regex(/^\p{Lu}\p{Ll}*$/u), ["Ärger"]],
  "backreference": [z.string().regex(/^([ab])-\1$/), ["b-b"]],
  "word boundary": [z.string().regex(/^[a ]*\bb$/), ["a b"]],
  "affixes": [z.string().startsWith("a").includes("/").endsWith("."), ["ab/c."]],
  "lower case": [z.string().lowercase(), ["straße"]],
  "template": [z.templateLiteral([z.int(), z.enum(["px", "em"])]), ["-12px"]],
  "email": [z.email(), ["o'neil+a@example.com"]],
  "url": [z.url(), ["https://example.com/a?b=c"]],
  "hostname": [z.hostname(), ["www.example.com"]],
  "uuid": [z.uuid(), [id]],
  "ulid": [z.ulid(), ["01ARZ3NDEKTSV4RRFFQ69G5FAV"]],
  "emoji": [z.emoji(), ["😀"]],
  "base64": [z.base64(), ["", "a/+b", "YQ=="]],
  "phone": [z.e164(), ["+14155550100"]],
  "ipv6": [z.ipv6(), ["2001:db8::1"]],
  "cidr": [z.cidrv4(), ["192.0.2.0/24"]],
  "date": [z.iso.date(), ["2024-02-29"]],
  "time": [z.iso.time(), ["08:30", "08:30:00.5"]],
  "datetime": [z.iso.datetime({ offset: true }), ["2024-02-29T08:30:00+01:00"]],
  "duration": [z.iso.duration(), ["P1DT2H", "P3W", "PT1.5S"]],
  "safe integer": [z.int(), [Number.MAX_SAFE_INTEGER, Number.MIN_SAFE_INTEGER, 0]],
  "uint32": [z.uint32(), [4294967295]],
  "float32": [z.float32(), [-0.5, 1e-7, 3e38]],
  "float64": [z.float64(), [Number.MAX_VALUE, Number.MIN_VALUE]],
  "cents": [z.number().multipleOf(0.01).min(0).max(1000), [0.07, 19.99, 1000]],
  "quarter hours": [z.int().multipleOf(15).min(0).max(1440), [0, 45]],
  "open interval in draft 4": [z.number().gt(0).lt(1), [1e-7, 0.5], draft4],
  "enum": [colour, ["grün", "blue/ish"]],
  "literals": [z.literal(["a", 2, 0.5, true, null]), ["a", 2, 0.5, true, null]],
  "nullable": [z.boolean().nullable(), [true, null]],
  "never": [z.object({ a: z.never().optional(), b: z.array(z.never()) }), [{ b: [] }]],
  "unknown": [z.object({ a: z.unknown() }), [{ a: [1, { b: null }] }]],
  "loose object": [z.looseObject({ "größe": z.number() }), [{ "größe": 1, more: [] }]],
  "catchall": [z.object({ a: z.string() }).catchall(z.boolean()), [{ a: "", b: true }]],
  "partial": [z.object({ a: z.null(), b: z.null(), c: z.null() }).partial(), [{}, { a: null, c: null }]],
  "tuple": [z.tuple([z.string(), z.number().optional()]), [["a"], ["a", 1]]],
  "tuple with a rest in draft 7": [z.tuple([z.string()], z.boolean()), [["a", true, false]], draft7],
  "record": [z.record(z.string(), z.number()), [{ "é": 1e21 }]],
  "record by pattern": [z.record(z.string().regex(/^x-[a-z]+$/), z.null()), [{ "x-a": null }]],
  "record by enum": [z.record(colour, z.boolean()), [{ "red": true, "grün": false, "blue/ish": true }]],
  "partial record": [z.partialRecord(colour, z.boolean()), [{ "grün": true, "red": true }]],
  "loose record": [z.looseRecord(z.string().regex(/^x/), z.boolean()), [{ x1: true, y: 1 }]],
  "union": [z.union([z.string(), z.array(z.number()).nonempty()]), ["a", [1]]],
  "tagged": [z.discriminatedUnion("kind", [cat, dog]), [{ kind: "cat", lives: 9 }, { kind: "dog" }]],
  "tag with a default": [z.discriminatedUnion("kind", [cat, dog]), [{ kind: "dog" }], { io: "input" }],
  "exclusive union": [z.xor([z.int().max(5), z.int().min(3)]), [2, 6]],
  "intersection": [z.intersection(z.object({ a: z.null() }), z.object({ b: z.null() })), [{ a: null, b: null }]],
  "tree": [tree, [{ label: "a", children: [{ label: "b", children: [] }] }]],
  "shared in draft 7": [z.object({ a: person, b: person.describe("B") }), [{ a: { name: "" }, b: { name: "" } }], draft7],
  "json": [z.json(), [{ a: [1, null, { b: "c" }] }]],
};

function fault([name, text]) {
  const { error } = types[name][0].safeParse(JSON.parse(text));
  return error ? error.issues[0].message : "";
}

function describe([name, [type, values, options]]) {
  return [name, { schema: z.toJSONSchema(type, options), values }];
}

const input = require("fs").readFileSync(0, "utf8");
const output = input ? JSON.parse(input).map(fault) : Object.fromEntries(Object.entries(types).map(describe));
console.log(JSON.stringify(output));

//! A table's DEFAULT, generated, NOT NULL and CHECK clauses, applied to whole batches.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{can_cast_types, concat};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::util::display::array_value_to_string;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, cast};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{self, Spanned};
use penstock_ingest::{Failures, RowRules, Unchanged};
use penstock_project::{Diagnostic, Table};
use penstock_store::type_name;

use crate::{Session, errors};

pub struct Rules {
    schema: SchemaRef,
    columns: Vec<ColumnRules>,
    checks: Vec<Rule>,
    /// A rule reads the clock, or the like, so these rules serve one load or request only.
    pub is_volatile: bool,
}

struct ColumnRules {
    default: Option<Rule>,
    generated: Option<Rule>,
    not_null: bool,
    is_volatile: bool,
}

struct Rule {
    sql: String,
    expr: Arc<dyn PhysicalExpr>,
    result: DataType,
    /// The positions of the columns that it reads.
    reads: Vec<usize>,
}

impl Rules {
    /// `now()` in a rule is the time of this call.
    pub fn new(session: &Session, table: &Table) -> Result<Self, Diagnostic> {
        let fields: Vec<_> =
            table.columns.iter().map(|it| it.member.field(session.lake.zone)).collect();
        let schema = Arc::new(Schema::new(fields));
        let scope = DFSchema::try_from_qualified_schema(table.name.name.as_str(), &schema)
            .map_err(Diagnostic::new)?;
        let compile =
            |sql: &ast::Expr, result: &DataType| Rule::new(session, table, sql, &scope, result);
        let mut columns = Vec::new();
        for (position, (column, field)) in table.columns.iter().zip(schema.fields()).enumerate() {
            let [default, generated] = [&column.default, &column.generated]
                .map(|sql| sql.as_ref().map(|sql| compile(sql, field.data_type())).transpose());
            let (default, generated) = (default?, generated?);
            if default.as_ref().is_some_and(|rule| !rule.reads.is_empty()) {
                let help = "for a value computed from other columns, write GENERATED ALWAYS AS (…)";
                return Err(column.site.error("a DEFAULT cannot read a column").help(help));
            }
            let is_pending =
                |&&at: &&usize| at >= position && table.columns[at].generated.is_some();
            if let Some(&at) = generated.iter().flat_map(|rule| &rule.reads).find(is_pending) {
                let (name, read) = (field.name(), schema.field(at).name());
                return Err(column
                    .site
                    .error(format!("`{name}` reads `{read}`, which is not generated yet"))
                    .help(
                        "a generated column can read only the generated columns declared before it",
                    ));
            }
            let is_volatile = column
                .default
                .iter()
                .chain(&column.generated)
                .any(|sql| session.volatile_call(sql).is_some());
            columns.push(ColumnRules {
                default,
                generated,
                not_null: column.not_null,
                is_volatile,
            });
        }
        let checks = table
            .checks
            .iter()
            .map(|sql| compile(sql, &DataType::Boolean))
            .collect::<Result<_, _>>()?;
        let is_volatile = columns.iter().any(|it| it.is_volatile)
            || table.checks.iter().any(|sql| session.volatile_call(sql).is_some());
        Ok(Rules { schema, columns, checks, is_volatile })
    }

    fn batch(&self, columns: &[ArrayRef]) -> Result<RecordBatch> {
        Ok(RecordBatch::try_new(self.schema.clone(), columns.into())?)
    }

    /// A column that is generated from unchanged values alone is unchanged too.
    fn carry_over(
        &self,
        column: usize,
        rule: &Rule,
        unchanged: &mut Unchanged,
        failures: &mut Failures,
    ) {
        for (row, left_out) in unchanged {
            let Some(&missing) = rule.reads.iter().find(|it| left_out.contains(it)) else {
                continue;
            };
            if rule.reads.iter().all(|it| left_out.contains(it)) {
                left_out.push(column);
                continue;
            }
            let [name, missing] = [column, missing].map(|at| self.schema.field(at).name());
            let why = format!(
                "column `{name}` needs `{missing}`, which this change leaves out as unchanged; \
                 give the source table REPLICA IDENTITY FULL"
            );
            failures.insert(*row, why);
        }
    }

    fn check_failure(&self, check: &Rule, columns: &[ArrayRef], row: usize) -> String {
        let value = |&at: &usize| match array_value_to_string(&columns[at], row) {
            Ok(text) if columns[at].is_valid(row) => {
                format!("{} is {text:.60}", self.schema.field(at).name())
            }
            _ => format!("{} is NULL", self.schema.field(at).name()),
        };
        let values: Vec<String> = check.reads.iter().map(value).collect();
        format!("CHECK ({}) failed: {}", check.sql, values.join(", "))
    }
}

impl Rule {
    fn new(
        session: &Session,
        table: &Table,
        sql: &ast::Expr,
        scope: &DFSchema,
        result: &DataType,
    ) -> Result<Self, Diagnostic> {
        let site = table.site.narrow(sql.span());
        let explain = |error| errors::explain(&error, sql, &site);
        let expr = session.logical_expression(sql, scope).map_err(explain)?;
        let given = expr.get_type(scope).map_err(explain)?;
        let fits = match result {
            DataType::Boolean => matches!(given, DataType::Boolean | DataType::Null),
            _ => can_cast_types(&given, result),
        };
        if !fits {
            let (given, wanted) = (type_name(&given), type_name(result));
            let help = format!("write an expression that gives {wanted}");
            return Err(site
                .error(format!("`{sql}` is {given}, but {wanted} is needed here"))
                .help(help));
        }
        let mut reads: Vec<usize> =
            expr.column_refs().iter().filter_map(|it| scope.maybe_index_of_column(it)).collect();
        reads.sort();
        let expr: Expr = cast(expr, result.clone());
        if reads.is_empty() {
            let help = format!("write a value of type {}", type_name(result));
            session
                .constant(&expr)
                .map_err(|error| site.error(errors::message(&error)).help(help))?;
        }
        let expr = session.physical_expression(expr, scope).map_err(explain)?;
        Ok(Rule { sql: sql.to_string(), expr, result: result.clone(), reads })
    }

    /// The rule's value for each row. A row for which it fails gets NULL and a failure, so one
    /// division by zero does not cost its neighbours.
    fn evaluate(
        &self,
        batch: &RecordBatch,
        first_row: usize,
        failures: &mut Failures,
    ) -> Result<ArrayRef> {
        let rows = batch.num_rows();
        match self.expr.evaluate(batch).and_then(|value| value.into_array(rows)) {
            Ok(values) => Ok(values),
            Err(error) if rows <= 1 => {
                if rows == 1 {
                    let reason = format!("`{}` failed: {}", self.sql, errors::message(&error));
                    failures.entry(first_row).or_insert(reason);
                }
                Ok(new_null_array(&self.result, rows))
            }
            Err(_) => {
                let half = rows / 2;
                let first = self.evaluate(&batch.slice(0, half), first_row, failures)?;
                let second =
                    self.evaluate(&batch.slice(half, rows - half), first_row + half, failures)?;
                Ok(concat(&[&first, &second])?)
            }
        }
    }
}

impl RowRules for Rules {
    fn is_volatile(&self, column: usize) -> bool {
        self.columns[column].is_volatile
    }

    fn apply(
        &self,
        given: &[ArrayRef],
        absent: &[Option<BooleanBuffer>],
        unchanged: &mut Unchanged,
    ) -> anyhow::Result<(Vec<ArrayRef>, Failures)> {
        let (rows, mut failures) = (given[0].len(), Failures::new());
        let mut given = given.iter().zip(absent);
        let (mut columns, absent): (Vec<ArrayRef>, Vec<_>) = (self
            .columns
            .iter()
            .zip(self.schema.fields()))
        .map(|(rules, field)| match rules.generated.is_none().then(|| given.next()).flatten() {
            Some((column, absent)) => (column.clone(), absent.as_ref()),
            None => (new_null_array(field.data_type(), rows), None),
        })
        .unzip();
        for (at, rules) in self.columns.iter().enumerate() {
            if let (Some(default), Some(absent)) = (&rules.default, absent[at]) {
                let defaults = default.evaluate(&self.batch(&columns)?, 0, &mut failures)?;
                columns[at] = zip(&BooleanArray::from(absent.clone()), &defaults, &columns[at])?;
            }
        }
        for (at, rules) in self.columns.iter().enumerate() {
            if let Some(generated) = &rules.generated {
                columns[at] = generated.evaluate(&self.batch(&columns)?, 0, &mut failures)?;
                self.carry_over(at, generated, unchanged, &mut failures);
            }
            let nulls = columns[at].nulls().filter(|_| rules.not_null).map(|nulls| !nulls.inner());
            let is_given = |row: &usize| unchanged.get(row).is_none_or(|it| !it.contains(&at));
            for row in nulls.iter().flat_map(BooleanBuffer::set_indices).filter(is_given) {
                let name = self.schema.field(at).name();
                failures
                    .entry(row)
                    .or_insert_with(|| format!("column `{name}` is NOT NULL, but has no value"));
            }
        }
        for check in &self.checks {
            let verdicts = check.evaluate(&self.batch(&columns)?, 0, &mut failures)?;
            let verdicts = verdicts.as_boolean();
            let is_known = |row| {
                unchanged.get(&row).is_none_or(|it| !it.iter().any(|at| check.reads.contains(at)))
            };
            // As in SQL, NULL passes.
            for row in (!verdicts.values())
                .set_indices()
                .filter(|&row| verdicts.is_valid(row) && is_known(row))
            {
                failures.entry(row).or_insert_with(|| self.check_failure(check, &columns, row));
            }
        }
        Ok((columns, failures))
    }
}

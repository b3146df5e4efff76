mod running;

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Schema};
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    MemorySchemaProvider,
};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::context::SQLOptions;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Volatility,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_plan::{PhysicalExpr, collect};
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::{self, Spanned, Statement};
use penstock_project::{Diagnostic, Name, Site, normalize, relations_read};
use penstock_store::Lake;

pub use running::{Effort, Rows, Stop};

use crate::provider::LAKE_URL;
use crate::syntax::{self, literals, wildcards};
use crate::types::Types;
use crate::{Catalog, errors, functions, pushdown, rewrite};

const CATALOG: &str = "penstock";

/// Plans and runs read-only SQL. Its queries share one pool of memory, and spill to disk past it.
pub struct Session {
    state: Arc<SessionState>,
    stop: Stop,
    pub lake: Lake,
    pub threads: usize,
}

impl Session {
    pub fn new(lake: &Lake, memory_bytes: usize, threads: usize) -> Result<Self> {
        let mut config = SessionConfig::new()
            .with_default_catalog_and_schema(CATALOG, "public")
            .with_create_default_catalog_and_schema(false)
            .with_information_schema(true);
        let options = config.options_mut();
        options.execution.time_zone = Some(lake.zone.to_string().parse()?);
        options.sql_parser.collect_spans = true;
        let environment =
            RuntimeEnvBuilder::new().with_memory_pool(Arc::new(FairSpillPool::new(memory_bytes)));
        let environment = environment.build_arc()?;
        environment
            .register_object_store(ObjectStoreUrl::parse(LAKE_URL)?.as_ref(), lake.storage.clone());
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(environment)
            // First, so that it goes before DataFusion's own.
            .with_expr_planners(vec![Arc::new(Types(lake.zone))])
            .with_default_features()
            .with_type_planner(Arc::new(Types(lake.zone)))
            .with_analyzer_rules(rewrite::analyzer_rules(lake.zone))
            .with_physical_optimizer_rules(pushdown::physical_rules())
            .build();
        functions::register(&mut state, lake.zone)?;
        Ok(Session { state: Arc::new(state), stop: Stop::new(), lake: lake.clone(), threads })
    }

    /// The same session, with queries that end when `stop` is cancelled.
    pub fn until(&self, stop: &Stop) -> Self {
        Session { state: self.state.clone(), stop: stop.clone(), lake: self.lake.clone(), ..*self }
    }

    /// The session's state for one statement, with `now()` read from the lake's clock.
    fn state(&self) -> SessionState {
        let mut state = SessionState::clone(&self.state);
        state.mark_start_execution();
        state.execution_props_mut().query_execution_start_time = self.now();
        state
    }

    fn now(&self) -> Option<chrono::DateTime<chrono::Utc>> {
        chrono::DateTime::from_timestamp_micros(self.lake.clock.now())
    }

    /// The typed, unoptimised plan of a statement that stands at `site`.
    pub fn plan(
        &self,
        catalog: &Catalog,
        mut statement: Statement,
        site: &Site,
    ) -> Result<LogicalPlan, Diagnostic> {
        let read_only = || {
            site.error("only a query is allowed here, and a query only reads")
                .help("define tables and views in the project's .sql files, and add rows with `penstock load`")
        };
        let is_query = matches!(statement, Statement::Query(_));
        if !is_query && !only_describes(&statement) {
            return Err(read_only());
        }
        syntax::repair(&mut statement, site)?;
        let named = wildcards::hide_columns(&mut statement, catalog);
        let mut state = self.state();
        state.register_catalog_list(self.relations_for(&statement, catalog, &named, site)?);
        let explain = |error| errors::explain(&error, &statement, site);
        let planning = state.statement_to_plan(datafusion::sql::parser::Statement::Statement(
            statement.clone().into(),
        ));
        let plan = self.lake.runtime.block_on(planning).map_err(explain)?;
        let allowed = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        allowed.verify_plan(&plan).map_err(|_| read_only())?;
        if matches!(plan, LogicalPlan::Show(_)) {
            return self.lake.runtime.block_on(shown(state, plan)).map_err(explain);
        } else if !is_query {
            return Ok(plan);
        }
        self.analyze(plan).map_err(explain)
    }

    /// The part of `catalog` that a statement needs, so that a big project plans no slower.
    fn relations_for(
        &self,
        statement: &Statement,
        catalog: &Catalog,
        named: &[&str],
        site: &Site,
    ) -> Result<Arc<dyn CatalogProviderList>, Diagnostic> {
        let mut names = Vec::new();
        let mut needs_all = !matches!(statement, Statement::Query(_));
        for sql in relations_read(statement) {
            match Name::from_sql(&sql) {
                Some(name) if name.schema == "information_schema" && name.name != "df_settings" => {
                    needs_all = true
                }
                Some(name) if catalog.provider(&name, named).is_some() => names.push(name),
                Some(name) if let Some((why, help)) = catalog.unavailable(&name) => {
                    return Err(site
                        .narrow(sql.span())
                        .error(format!("`{name}` {why}"))
                        .help(help));
                }
                _ => {
                    let known = catalog.names().map(Name::to_string);
                    return Err(site
                        .narrow(sql.span())
                        .error(format!("unknown table `{sql}`"))
                        .suggest(&sql.to_string(), known));
                }
            }
        }
        if needs_all {
            names = catalog.names().cloned().collect();
        }
        let schemas = MemoryCatalogProvider::new();
        let register = |name: &Name| -> Result<()> {
            let schema = schemas
                .schema(&name.schema)
                .unwrap_or_else(|| Arc::new(MemorySchemaProvider::new()));
            if let Some(provider) =
                catalog.provider(name, named).filter(|_| !schema.table_exist(&name.name))
            {
                schema.register_table(name.name.clone(), provider)?;
            }
            schemas.register_schema(&name.schema, schema).map(drop)
        };
        names.iter().try_for_each(register).map_err(Diagnostic::new)?;
        let list = MemoryCatalogProviderList::new();
        list.register_catalog(CATALOG.into(), Arc::new(schemas));
        Ok(Arc::new(list))
    }

    pub fn aggregate(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.state.aggregate_functions().get(name).cloned()
    }

    /// The first call of a function that can give another result for the same arguments.
    pub fn volatile_call(&self, syntax: &impl ast::Visit) -> Option<ast::Ident> {
        let found = ast::visit_expressions(syntax, |expr| {
            if let ast::Expr::Function(call) = expr
                && let Some(name) = call.name.0.last().and_then(|part| part.as_ident())
                && let Some(function) = self.state.scalar_functions().get(&normalize(name))
                && function.signature().volatility != Volatility::Immutable
            {
                return ControlFlow::Break(name.clone());
            }
            ControlFlow::Continue(())
        });
        found.break_value()
    }

    pub(crate) fn logical_expression(&self, sql: &ast::Expr, schema: &DFSchema) -> Result<Expr> {
        let mut sql = ast::ExprWithAlias { expr: sql.clone(), alias: None };
        literals::keep_digits(&mut sql);
        self.state.create_logical_expr_from_sql_expr(sql, schema)
    }

    /// An expression that runs on its own, with the meaning that it would have in a query.
    pub fn physical_expression(
        &self,
        expr: Expr,
        schema: &DFSchema,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        let simplifier = self.simplifier(schema);
        let expr =
            rewrite::analyze(expr, schema, self.lake.zone, |expr| simplifier.coerce(expr, schema))?;
        self.state.create_physical_expr(simplifier.simplify(expr)?, schema)
    }

    pub fn simplifier(&self, schema: &DFSchema) -> ExprSimplifier {
        let context = SimplifyContext::builder()
            .with_schema(Arc::new(schema.clone()))
            .with_config_options(self.state.config_options().clone())
            .with_query_execution_start_time(self.now());
        ExprSimplifier::new(context.build())
    }

    /// A row filter, for a relation with these columns.
    pub fn condition(&self, sql: &ast::Expr, columns: &Schema) -> Result<Expr> {
        let schema = DFSchema::try_from(columns.clone())?;
        let condition = self.logical_expression(sql, &schema)?;
        match condition.get_type(&schema)? {
            DataType::Boolean => Ok(condition),
            _ => plan_err!("it is not true or false"),
        }
    }

    /// Gives the expressions of a plan that was built by hand the meaning that they have in SQL.
    pub fn analyze(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        self.state.analyzer().execute_and_check(plan, self.state.config_options(), |_, _| {})
    }

    /// The value of an expression that reads no column.
    pub fn constant(&self, expr: &Expr) -> Result<ScalarValue> {
        if let Expr::Literal(value, _) = expr {
            return Ok(value.clone());
        }
        let one_row = RecordBatchOptions::new().with_row_count(Some(1));
        let batch =
            RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row)?;
        let value = self.physical_expression(expr.clone(), &DFSchema::empty())?.evaluate(&batch)?;
        ScalarValue::try_from_array(&value.into_array(1)?, 0)
    }
}

fn only_describes(statement: &Statement) -> bool {
    match statement {
        Statement::Explain { statement, .. } => matches!(**statement, Statement::Query(_)),
        Statement::ExplainTable { .. }
        | Statement::ShowTables { .. }
        | Statement::ShowColumns { .. }
        | Statement::ShowFunctions { .. } => true,
        _ => false,
    }
}

/// SHOW and DESCRIBE read the catalog when they run, and only this `state` has it.
async fn shown(state: SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    let physical = state.create_physical_plan(&plan).await?;
    let rows =
        MemTable::try_new(physical.schema(), vec![collect(physical, state.task_ctx()).await?])?;
    LogicalPlanBuilder::scan("shown", provider_as_source(Arc::new(rows)), None)?.build()
}
